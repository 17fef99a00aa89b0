"""Where samples come from: image folders, tables and torch datasets."""
