"""Batched transforms: steps that run on many images at once, through the kernels. A StepSpec names each one."""

from cachecomp.steps.batched.base import BatchedTransform, Treatment, batched_transform_of

__all__ = ["BatchedTransform", "Treatment", "batched_transform_of"]
