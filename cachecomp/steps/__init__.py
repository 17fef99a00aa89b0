"""What each transform means: how it is recognised, what it draws, and what it asks of the kernels."""

from cachecomp.steps import adapters

adapters.load()  # A Step looks its properties up in the registry, so that is filled before any is made.
