"""One module for each library of transforms. Each registers its Adapter, and a StepSpec for the steps that it knows.

Every process imports these modules, so they import torch and their own library only inside functions.
"""

import importlib
import pkgutil


def load() -> None:
    """Import every module in this folder, so that a new library needs no edit elsewhere."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
