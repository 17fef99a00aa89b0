"""Catches randomness in code whose results are stored."""
