"""The limit on an image's aspect. A sliver is a small file, but resizing its short side could take all memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from cachecomp.errors import BadSample
from cachecomp.steps.pipeline import Pipeline
from cachecomp.steps.sizes import resized

ORDINARY_ASPECT = 16  # Images up to this are never refused.
_MOST_RESIZED_PIXELS = 1 << 27


def leading_short_side(pipelines: Sequence[Pipeline]) -> int | None:
    """What the first step that sets the image's size makes its short side, if that step keeps the aspect."""
    for pipeline in pipelines:
        for step in (*pipeline.cached, *pipeline.live):
            if pipeline.primary and step.sets_size:
                sides = np.ravel(step.args["size"]).tolist()
                keeps_aspect = step.is_resize and len(sides) == 1 and not step.args.get("max_size")
                return sides[0] if keeps_aspect else None
    return None


def sliver_fault(sample: Any, short_side: int | None) -> BadSample | None:
    """The reason to refuse a PIL image, or a tuple that begins with one, if resizing it would be past the limit."""
    image = sample[0] if type(sample) is tuple and sample else sample
    if short_side is None or not isinstance(image, Image.Image):
        return None
    width, height = image.size
    if not 0 < ORDINARY_ASPECT * min(height, width) < max(height, width):
        return None
    tall, wide = resized((height, width), short_side, None)
    if tall * wide <= max(height * width, _MOST_RESIZED_PIXELS):
        return None
    return BadSample(
        f"Resize({short_side}) would turn this {width:,}x{height:,} image into {wide:,}x{tall:,}, and the limit is "
        f"{_MOST_RESIZED_PIXELS:,} pixels. Resize's max_size would avoid that."
    )
