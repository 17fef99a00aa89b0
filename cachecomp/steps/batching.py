"""Runs a `cached(step, batch_size=)` on stacked samples, on its device, and splits the result into rows again."""

import collections
import copy
import functools
import itertools
import threading
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.dropout import _DropoutNd

from cachecomp.errors import CacheError
from cachecomp.steps.randomness.guard import differs
from cachecomp.steps.randomness.holdings import Holdings
from cachecomp.steps.step import Step

Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # Of the call for one sample.
_runners: "weakref.WeakValueDictionary[tuple[Any, ...], BatchRunner]" = weakref.WeakValueDictionary()
_making_runner = threading.Lock()


class BatchRunner:
    """Calls a step on batches. A model that is elsewhere is copied to the device, so the user's stays as it is."""

    def __init__(self, step: Callable[..., Any], device: str | None) -> None:
        """Without a `device`, it runs where the step's model is."""
        model = model_of(step)
        held = [model] if model is not None else Holdings([step], by_name=True).objects
        models = [value for value in held if isinstance(value, torch.nn.Module)]
        _check_frozen(models)
        tensors = [tensor for part in models for tensor in itertools.chain(part.parameters(), part.buffers())]
        self.device = _usable(device or (tensors[0].device if tensors else "cpu"))
        self._step = step
        if device and model is not None and any(tensor.device != self.device for tensor in tensors):
            self._step = copy.deepcopy(step)
            getattr(self._step, "__self__", self._step).to(self.device)  # type: ignore[union-attr]
        self._lock = threading.Lock()  # One batch at a time takes the device's memory.
        self._has_checked_mixing = False

    def __call__(self, *args: Any, **named: Any) -> Any:
        """Return one sample's result."""
        return self._run_group([(args, named)])[0]

    def apply(self, apply_to_sample: Callable[[Any, Any], Any], samples: Sequence[Any]) -> list[Any]:
        """Return the samples with the step's results. `apply_to_sample` is `Pipeline.apply`, which picks members."""
        calls: list[Arguments] = []

        def collect(*args: Any, **named: Any) -> Any:
            calls.append((args, named))
            return named or (args if len(args) > 1 else args[0])

        for sample in samples:
            apply_to_sample([collect], sample)
        results = iter(self._run(calls))
        return [apply_to_sample([lambda *args, **named: next(results)], sample) for sample in samples]

    def _run(self, calls: Sequence[Arguments]) -> list[Any]:
        """Return the result of each call. Those with arguments of the same shapes go into one batch."""
        groups = collections.defaultdict(list)
        for place, call in enumerate(calls):
            groups[_form(call)].append(place)
        results: dict[int, Any] = {}
        for places in groups.values():
            group = [calls[place] for place in places]
            rows = self._run_group(group)
            if len(group) > 1 and not self._has_checked_mixing:
                self._check_mixing(group, rows)
            results.update(zip(places, rows, strict=True))
        return [results[place] for place in range(len(calls))]

    def _run_group(self, calls: Sequence[Arguments]) -> list[Any]:
        """Make one batch, and return its rows on the CPU."""
        args, named = _map(self._stack, *calls)
        with self._lock, torch.no_grad():
            batch = _map(functools.partial(_on_host, len(calls)), self._step(*args, **named))
            return [_map(functools.partial(_row, row), batch) for row in range(len(calls))]

    def _check_mixing(self, calls: Sequence[Arguments], rows: Sequence[Any]) -> None:
        """See that a row is the same among other samples. In a batch of the same size, it is rounded alike."""
        for place in (0, -1):
            if not _agree(self._run_group([calls[place]] * len(calls))[place], rows[place]):
                if not _agree(self._run_group(calls)[place], rows[place]):
                    raise differs()
                raise CacheError(
                    "The cached step's result for a sample depends on the other samples in the batch. Reduce over "
                    "each sample's own axes, or leave out `batch_size`."
                )
        self._has_checked_mixing = True

    def _stack(self, *values: Any) -> Any:
        if isinstance(values[0], str):
            return list(values)
        if values[0] is None:
            return None
        if not isinstance(values[0], torch.Tensor | np.ndarray | np.generic | int | float):
            raise CacheError(
                f"A step with a `batch_size` takes tensors or arrays, not a {type(values[0]).__name__}. "
                "Put ToTensor or another conversion before it."
            )
        return torch.utils.data.default_collate(list(values)).to(self.device)


def runner_of(step: Step) -> BatchRunner:
    """Return the runner of a step with a `batch_size`. A build has one, so the device holds one copy of a model."""
    assert step.call is not None
    assert step.batching is not None
    key = id(step.call), step.args["code"], step.batching.device
    with _making_runner:
        return _runners.get(key) or _runners.setdefault(key, BatchRunner(step.call, step.batching.device))


def model_of(step: Any) -> torch.nn.Module | None:
    """Return the model that a step is, or is a method of."""
    owner = step.__self__ if isinstance(step, types.MethodType) else step
    return owner if isinstance(owner, torch.nn.Module) else None


def _usable(device: str | torch.device) -> torch.device:
    """Return the device with its index, as tensors give it."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise CacheError(f"cached() cannot use the device {device}: {reason}. Give another `device`.") from None


def _check_frozen(models: Sequence[torch.nn.Module]) -> None:
    """Refuse layers that are random, or that mix the samples of a batch. Running them could also change the model."""
    for model in models:
        for name, layer in model.named_modules():
            kind = getattr(layer, "original_name", type(layer).__name__)  # TorchScript keeps only the name.
            place = f"{type(model).__name__}.{name} ({kind})" if name else kind
            is_batch_norm = isinstance(layer, _BatchNorm) or kind.startswith("BatchNorm")
            keeps_statistics = isinstance(layer, _NormBase) and layer.track_running_stats
            drops = (isinstance(layer, _DropoutNd) or kind.startswith("Dropout")) and getattr(layer, "p", 1) > 0
            if getattr(layer, "training", False) and (is_batch_norm or keeps_statistics or drops):
                effect = "is random" if drops else "depends on its batch and changes as it runs"
                raise CacheError(
                    f"A cached model must be frozen, but {place} is in training mode, where it {effect}. "
                    "Call `.eval()` on the model first."
                )
            if isinstance(layer, _BatchNorm) and layer.running_mean is None:
                raise CacheError(
                    f"{place} has no running statistics, so each sample's result depends on its batch. "
                    "Such a model cannot be cached."
                )


def _map(function: Callable[..., Any], *trees: Any) -> Any:
    """Apply a function to the matching leaves of nested tuples, lists and dicts."""
    first = trees[0]
    if isinstance(first, Mapping):
        return {key: _map(function, *(tree[key] for tree in trees)) for key in first}
    if isinstance(first, tuple | list):
        parts = [_map(function, *leaves) for leaves in zip(*trees, strict=True)]
        return parts if isinstance(first, list) else getattr(first, "_make", tuple)(parts)
    return function(*trees)


def _form(tree: Any) -> Any:
    """Return what values must share to be stacked."""
    if isinstance(tree, Mapping):
        return frozenset((key, _form(value)) for key, value in tree.items())
    if isinstance(tree, tuple | list):
        return tuple(map(_form, tree))
    if isinstance(tree, torch.Tensor | np.ndarray):
        return str(tree.dtype), *tree.shape
    return type(tree)


def _agree(row: Any, other: Any) -> bool:
    """Tell whether two rows are equal, but for the order in which a GPU may add up."""
    verdicts = []

    def compare(one: Any, two: Any) -> None:
        if one is not None:
            one, two = torch.as_tensor(one), torch.as_tensor(two)
            if one.shape != two.shape or not one.is_floating_point() or not one.numel():
                verdicts.append(torch.equal(one, two))
            else:
                largest = float(two.nan_to_num(0, 0, 0).abs().max())
                tolerance = largest * max(1e-4, 4 * torch.finfo(one.dtype).eps)
                verdicts.append(torch.allclose(one, two, 0, tolerance, equal_nan=True))

    _map(compare, row, other)
    return all(verdicts)


def _on_host(rows: int, value: Any) -> Any:
    if value is None:
        return None
    is_array = isinstance(value, torch.Tensor | np.ndarray)
    if not is_array or tuple(value.shape[:1]) != (rows,):
        given = f"the shape {tuple(value.shape)}" if is_array else f"a {type(value).__name__}"
        raise CacheError(
            f"A step with a `batch_size` must give tensors with a row for each sample, but gave {given} for a batch "
            f"of {rows}. Keep the batch as the first axis: use `flatten(1)` rather than `squeeze()`."
        )
    return value.detach().cpu() if isinstance(value, torch.Tensor) else value


def _row(row: int, batch: Any) -> Any:
    """Copy a row, so that it does not keep its batch alive, nor change with a buffer that the step uses again."""
    if batch is None:
        return None
    return batch[row].clone() if isinstance(batch, torch.Tensor) else batch[row].copy()
