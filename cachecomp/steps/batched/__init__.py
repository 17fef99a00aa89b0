"""The batched forms of torchvision's steps. Importing a module here registers its forms."""

from cachecomp.steps.batched import colours, containers, conversions, crops, erasing, policies, resizes, warps  # noqa: F401
from cachecomp.steps.batched.base import BatchedTransform, Treatment, batched_transform_of

__all__ = ["BatchedTransform", "Treatment", "batched_transform_of"]
