"""From a recipe or a dataset to a published cache."""
