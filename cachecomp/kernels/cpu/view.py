"""The fused gather: read, crop, resize, pad, flip and convert each sample in one pass."""

import ctypes
from typing import Any

import numpy as np

from cachecomp.kernels.cpu.resample import resize_window
from cachecomp.kernels.ops import Conversion, Rows, View


def gather(
    rows: Rows, view: View | None, out: Rows, conversion: Conversion | None = None, channels_last: bool = False
) -> None:
    """Write each image of `rows`, seen through `view` and converted, to its place in `out`."""
    for i, shape in enumerate(rows.shapes):
        image: Any = np.frombuffer(ctypes.string_at(int(rows.addresses[i]), int(shape.prod())), np.uint8).reshape(shape)
        if view is not None:
            top, left, height, width = view.box[i]
            image = image[:, top : top + height, left : left + width]
            rows_, columns = (int(side) for side in view.size[i])
            image = resize_window(image.transpose(1, 2, 0), (rows_, columns), (0, 0, rows_, columns), view.filter)
            top, left, height, width = view.window[i]
            pads = [(max(0, -top), max(0, top + height - rows_)), (max(0, -left), max(0, left + width - columns))]
            pad: Any = np.pad
            image = np.stack(
                [
                    pad(plane, pads, view.pad_mode, **({"constant_values": f} if view.pad_mode == "constant" else {}))
                    for plane, f in zip(image, view.fill, strict=False)
                ]
            )[:, max(top, 0) :, max(left, 0) :][:, :height, :width]
            image = image[:, :: -1 if view.flip[i, 0] else 1, :: -1 if view.flip[i, 1] else 1]
        if image.shape != tuple(out.shapes[i]):
            raise ValueError(f"Sample {i} has the shape {image.shape}, but its output has {tuple(out.shapes[i])}.")
        if conversion is not None:
            image = np.stack([conversion.table[c][plane] for c, plane in enumerate(image)])
        data = (image.transpose(1, 2, 0) if channels_last else image).tobytes()
        ctypes.memmove(int(out.addresses[i]), data, len(data))
