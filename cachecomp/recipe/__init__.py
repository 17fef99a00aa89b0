"""Recipes: YAML files that name a dataset's splits and their transforms."""
