"""Drafting a recipe from a look at the data, for `cachecomp init`."""

from cachecomp.tools.draft.file import write_recipe

__all__ = ["write_recipe"]
