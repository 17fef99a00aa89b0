"""TrivialAugmentWide, RandAugment and AutoAugment: in each round, every sample gets one operation from a list."""

import numpy as np
import torch

from cachecomp.kernels.ops import Floats, Ints, Op
from cachecomp.steps.batched.base import BatchedTransform, below
from cachecomp.steps.batched.colours import Recolouring, lowest_solarized
from cachecomp.steps.batched.learned import POLICIES
from cachecomp.steps.batched.warps import Warping
from cachecomp.steps.image_spec import ImageSpec, require
from cachecomp.steps.stage_builder import Pair, PerSample, StageBuilder

_WARPS = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
_BLENDS = {"Brightness": Op.BRIGHTNESS, "Color": Op.SATURATION, "Contrast": Op.CONTRAST, "Sharpness": Op.SHARPNESS}
_TONES = {"Posterize": Op.POSTERIZE, "Solarize": Op.SOLARIZE, "AutoContrast": Op.AUTOCONTRAST, "Equalize": Op.EQUALIZE}
_COLOURS = {**_BLENDS, **_TONES, "Identity": Op.NONE, "Invert": Op.SOLARIZE}
OPERATIONS = (*_WARPS, *_COLOURS)
_OPS = np.array([_COLOURS.get(name, Op.NONE) for name in OPERATIONS], np.int64)
_ROUNDING = 1 + 1e-7  # Undoes float32's error where a share of a side is a whole number of pixels.
_COMMON = len(OPERATIONS) - 1  # Only AutoAugment inverts.


class _Policy(BatchedTransform):
    """Applies one operation from OPERATIONS to each sample in each round. Subclasses differ in how they draw it."""

    # The strongest magnitudes.
    shear = 0.3
    shift = 150 / 331  # A share of the side, unless it is in pixels.
    shift_in_pixels = False
    turn = 30.0
    blend = 0.9
    bits_dropped = 4

    def prepare_operations(self, spec: ImageSpec, bins: int) -> None:
        """Tabulate what each operation does, by the operation, its sign and the bin of its magnitude."""
        require(isinstance(bins, int) and bins > 1 and not (self.v1 and spec.is_float))
        self.colours = Recolouring(spec, self.v1, [*_BLENDS.values(), *_TONES.values()])
        self.warps = Warping(self.args, spec, self.v1)
        self.amounts = np.zeros((len(OPERATIONS), 2, bins))
        self.motions = np.zeros((5, len(OPERATIONS), 2, bins))  # Only an operation's own motion is not 0.

        def ramp(first: float, last: float) -> Floats:
            return torch.linspace(first, last, bins, device="cpu").double().numpy()

        for sign, factor in enumerate((1, -1)):
            lean, shift = np.degrees(np.arctan(ramp(0, self.shear))), ramp(0, self.shift)
            for op, motion in enumerate((lean, lean, shift, shift, -ramp(0, self.turn))):
                self.motions[op, op, sign] = factor * motion
            for name in _BLENDS:
                self.amounts[OPERATIONS.index(name), sign] = 1 + factor * ramp(0, self.blend)
        dropped = torch.arange(bins, device="cpu") / ((bins - 1) / self.bits_dropped)
        if self.v1:
            bits = 8 - dropped.round()
            thresholds = ramp(255, 0)
        else:
            bits = (8 - dropped).round()
            thresholds = ramp(1, 0) * (1 if spec.is_float else 255)
        self.amounts[OPERATIONS.index("Posterize")] = bits.numpy()
        self.amounts[OPERATIONS.index("Solarize")] = [lowest_solarized(value, spec) for value in thresholds.tolist()]

    def lower(self, builder: StageBuilder, op: Ints, sign: Ints, strength: Ints) -> None:
        """Add a colour stage and a warp for each round.

        Each argument is (n, rounds): an index into OPERATIONS, 1 for a negative magnitude, and the magnitude's bin.
        """
        for ops, signs, bins in zip(op.T, sign.T, strength.T, strict=True):
            self.colours.add_one(builder, _OPS[ops], self.amounts[ops, signs, bins])
            shear_x, shear_y, dx, dy, angle = self.motions[:, ops, signs, bins]
            height, width = builder.size
            if not self.shift_in_pixels:
                dx, dy = dx * width * _ROUNDING, dy * height * _ROUNDING
            about_middle = ops >= 2  # Shears are about the corner.
            self.warps.add(
                builder,
                angle=angle,
                translate=(np.trunc(dx), np.trunc(dy)),
                shear=(shear_x, shear_y),
                center=(about_middle * (width / 2), about_middle * (height / 2)),
                chosen=ops < len(_WARPS),
            )


class TrivialAugmentWide(_Policy):
    """One random operation with a random magnitude."""

    shear = 0.99
    shift = 32.0
    shift_in_pixels = True
    turn = 135.0
    blend = 0.99
    bits_dropped = 6
    draws = 3

    def prepare(self, spec: ImageSpec) -> None:
        self.prepare_operations(spec, self.args["num_magnitude_bins"])

    def draw(self, numbers: Floats, size: Pair) -> dict[str, PerSample]:
        op, sign, strength = numbers[:, :, None]
        return {"op": below(op, _COMMON), "sign": below(sign, 2), "strength": below(strength, self.amounts.shape[2])}


class RandAugment(_Policy):
    """`num_ops` random operations with a fixed magnitude."""

    def prepare(self, spec: ImageSpec) -> None:
        self.prepare_operations(spec, self.args["num_magnitude_bins"])
        require(isinstance(self.args["magnitude"], int) and 0 <= self.args["magnitude"] < self.amounts.shape[2])
        self.draws = 2 * max(self.args["num_ops"], 0)

    def draw(self, numbers: Floats, size: Pair) -> dict[str, PerSample]:
        op = below(numbers[::2].T, _COMMON)
        return {"op": op, "sign": below(numbers[1::2].T, 2), "strength": np.full_like(op, self.args["magnitude"])}


class AutoAugment(_Policy):
    """A random pair of operations from a learned policy."""

    draws = 5

    def prepare(self, spec: ImageSpec) -> None:
        require(self.args["policy"] in POLICIES)
        self.prepare_operations(spec, 10)
        words = np.array(POLICIES[self.args["policy"]].split()).reshape(-1, 2, 3).T
        self.ops = np.array([[OPERATIONS.index(name) for name in names] for names in words[0]])
        self.chances, self.strengths = words[1].astype(np.float64), words[2].astype(np.int64)

    def draw(self, numbers: Floats, size: Pair) -> dict[str, PerSample]:
        pair = below(numbers[0], self.ops.shape[1])
        op = np.where(numbers[1:3] < self.chances[:, pair], self.ops[:, pair], OPERATIONS.index("Identity"))
        return {"op": op.T, "sign": below(numbers[3:].T, 2), "strength": self.strengths.T[pair]}
