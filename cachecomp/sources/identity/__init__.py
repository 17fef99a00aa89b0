"""Identifies a dataset by hashing it with all that it reaches."""
