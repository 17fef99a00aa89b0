"""The DataLoader: order, prefetching and placement."""
