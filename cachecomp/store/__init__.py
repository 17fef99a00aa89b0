"""A cache on disk."""
