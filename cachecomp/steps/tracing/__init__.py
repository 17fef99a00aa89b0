"""Finds out what code does with its transforms, by running it with recorders in their place."""
