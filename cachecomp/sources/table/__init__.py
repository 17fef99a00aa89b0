"""CSV tables as a source of samples."""
