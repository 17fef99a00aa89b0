"""The parts of `sources.object_graph`, which hashes a dataset with all that it reaches."""
