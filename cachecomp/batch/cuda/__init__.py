"""Makes batches on a GPU."""
