"""Judging a loader's output against torchvision's, without needing its order or its random draws."""

from collections import Counter, defaultdict

import numpy as np
import torch
import xxhash

from benchmarks.job import labels

EXACT, ALIKE = "bit-exact", "same distribution"
_MOST_SIGMAS = 4.5


def _leaves(batch):
    return [leaf for part in batch for leaf in (part.values() if isinstance(part, dict) else [part])]


def _layout(batch):
    return [f"{leaf.dtype} {list(leaf.shape[1:])}".removeprefix("torch.") for leaf in _leaves(batch)]


def _digests(batch):
    digests = [0] * len(batch[-1])
    for leaf in _leaves(batch):
        rows = zip(leaf.numpy().reshape(len(leaf), -1) if leaf.dim() < 3 else leaf.numpy(), digests, strict=True)
        digests = [xxhash.xxh3_64_intdigest(np.ascontiguousarray(row), seed) for row, seed in rows]
    return digests


def _features(image):
    """Numbers that move with the crop, the flip, the angle, the colours and the sharpness."""
    image = image.numpy()
    _, height, width = image.shape
    left, top = image[:, :, : width // 2], image[:, : height // 2]
    steps = np.diff(image[0, height // 4 : -height // 4, width // 4 : -width // 4])
    lean = (steps * abs(steps)).sum() / ((steps**2).sum() + 1e-6)  # A flip changes its sign; a shift hardly moves it.
    halves = left.mean() - image.mean(), top.mean()
    values = *image.mean((1, 2)), image.std(), *halves, image[:, 0, 0].mean(), abs(steps).mean(), lean
    return [float(value) for value in values]


class Summary:
    """What a trial keeps of an epoch."""

    def __init__(self, is_random):
        self._is_random = is_random
        self._layout, self._digests, self._features, self._classes, self._rows = None, Counter(), [], [], 0

    def add(self, batch):
        self._layout = self._layout or _layout(batch)
        self._rows += len(batch[-1])
        if batch[-1].dim() == 1:
            self._classes.append(len(np.unique(batch[-1].numpy())))
        if not self._is_random:
            self._digests.update(_digests(batch))
        elif len(self._features) < (4096 if batch[0].shape[-1] < 64 else 1024):  # torchvision must draw as many.
            self._features += [(int(label), _features(image)) for image, label in zip(*batch, strict=True)]

    def result(self, whole):
        return {
            "layout": self._layout,
            "rows": self._rows,
            "whole": whole,
            "digests": list(self._digests.items()),
            "features": self._features,
            "classes_per_batch": float(np.mean(self._classes or 0)),
        }


def verdict(job, summary):
    """Judge an epoch: EXACT, ALIKE, or how the values differ. A wrong count, dtype or shape is a ValueError."""
    if summary["whole"] and summary["rows"] != job.rows:
        raise ValueError(f"an epoch has {summary['rows']} samples, not {job.rows}")
    batch, counts = _distinct(job)
    if summary["layout"] != _layout(batch):
        raise ValueError(f"a sample is {summary['layout']}, not {_layout(batch)}")
    if job.workload.is_random:
        sigmas = _distance(job, summary["features"])
        return ALIKE if sigmas < _MOST_SIGMAS else f"another distribution ({sigmas:.0f} sigma)"
    surplus = Counter(dict(summary["digests"]))
    for digest, count in zip(_digests(batch), counts, strict=True):
        surplus[digest] -= count
    wrong = (+surplus).total()
    return f"{wrong / summary['rows']:.1%} of samples differ" if wrong else EXACT


def _originals(job):
    dataset = job.dataset()
    _, firsts, counts = np.unique(dataset.targets, return_index=True, return_counts=True)
    return [dataset[int(first)][0] for first in firsts], counts


def _distinct(job):
    """Each distinct sample as the source's own libraries give it, and how often it occurs."""
    if job.workload.data == "table":
        return torch.load(job.source / "table.pt"), [1] * job.rows
    if job.workload.data == "floats":
        values = torch.from_numpy(np.load(job.source / "distinct.npy"))
        return [values], np.bincount(np.arange(job.rows) % len(values))
    if job.workload.data == "text":
        encodings = list(map(job.tokenizer().encode, job.texts()))
        tokens = torch.tensor([e.ids for e in encodings]), torch.tensor([e.attention_mask for e in encodings])
        return [*tokens, torch.arange(len(encodings))], np.bincount(labels(len(encodings), job.rows))
    images, counts = _originals(job)
    return [torch.stack(list(map(job.transform(), images))), torch.arange(len(images))], counts


def _distance(job, features):
    """The largest energy distance, over the features, between draws and torchvision's draws on the same image.

    Its mean is zero only for equal distributions, so frozen or missing steps show too. In standard errors.
    """
    torch.manual_seed(0)
    images, transform, drawn, terms = _originals(job)[0], job.transform(), defaultdict(list), []
    for label, values in features:
        drawn[label].append(np.array(values))
        if len(drawn[label]) == 2:
            a, b = drawn.pop(label)
            x, y = (np.array(_features(transform(images[label]))) for _ in range(2))
            across = (abs(a - x) + abs(a - y) + abs(b - x) + abs(b - y)) / 2
            # Scaled, so that no image outweighs the rest. The scale treats all four alike, so the mean stays zero.
            terms.append((across - abs(a - b) - abs(x - y)) / (np.ptp([a, b, x, y], axis=0) + 1e-3))
    return float(np.max(np.mean(terms, 0) / (np.std(terms, 0) / len(terms) ** 0.5 + 1e-3)))
