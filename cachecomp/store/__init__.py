"""A cache on disk: its format, and reading, writing, publishing and checking it."""
