"""What to do about randomness in each kind of stored code. A refusal ends with one of these."""

FOR_DATASET = (
    "Put `@cachecomp.cached` on the dataset's loading method `load(self, index)`, and have `__getitem__` call it and "
    "do the rest, which then stays live. Or move the random part to build(..., transform=...)."
)
FOR_METHOD = "Move the random part out of the `@cached` method into `__getitem__`, where it stays live."
FOR_ITERABLE = (
    "Have `__iter__` give the same samples in the same order each time. Shuffle with the DataLoader, and move random "
    "steps to build(..., transform=...)."
)
FOR_LOADER = "Move the random part out of the `loader` into the `transform`, where it stays live."
FOR_STEP = "Take the step out of cached(), so that it stays live."
