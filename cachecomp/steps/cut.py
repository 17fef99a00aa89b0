"""Where a pipeline is cut into the steps that are stored and the steps that stay live."""

from collections.abc import Sequence
from typing import Literal

from cachecomp.errors import CacheError
from cachecomp.steps.adapters.user import cached_in
from cachecomp.steps.registry import USER
from cachecomp.steps.step import Step

# What is known of a pipeline's input: an 8-bit PIL image or tensor, wider values, or nothing.
Input = Literal["8-bit", "wide", "unknown"]


def cut(steps: Sequence[Step], given: Input) -> tuple[list[Step], list[Step]]:
    """Split steps into the cached and the live, at the first that is random or unknown.

    A conversion at the end of the deterministic steps stays live too, so that pixels are stored as uint8.
    """
    end = _count_deterministic(steps)
    while end and steps[end - 1].is_operation:  # They cost next to nothing, and often widen the values.
        end -= 1
    start = _start_of_conversion(steps[:end])
    if given == "wide" or any(step.spec.scales for step in steps[:start]):
        start = end  # No longer 8-bit, so there is nothing to save.
    cached, live = list(steps[:start]), list(steps[start:])
    # CenterCrop takes no numpy array, so it cannot move up to an input that may be one.
    if cached:
        can_crop = not cached[-1].is_user
    else:
        can_crop = given == "8-bit"
    if can_crop:
        while place := _movable_crop(live[: end - len(cached)]):
            cached.append(live.pop(place))
    return cached, live


def _count_deterministic(steps: Sequence[Step]) -> int:
    """Count the steps before the first that is random or unknown."""
    for place, step in enumerate(steps):
        if not step.is_deterministic:
            return place
    return len(steps)


def _start_of_conversion(steps: Sequence[Step]) -> int:
    """Find where the closing run of conversions and centre crops first makes a tensor or scales one."""
    start = len(steps)
    while start and (steps[start - 1].spec.conversion or steps[start - 1].is_center_crop):
        start -= 1
    while start < len(steps) and not (steps[start].makes_tensor or steps[start].spec.scales):
        start += 1
    return start


def _movable_crop(steps: Sequence[Step]) -> int | None:
    """Find a centre crop that gives the same result ahead of the conversions before it."""
    for place, step in enumerate(steps):
        if step.is_center_crop:
            return place
        if step.is_normalize:  # It changes the colour that a later crop pads with.
            return None
    return None


def why_live(live: Sequence[Step]) -> list[str]:
    """Give the reason why each live step is not cached, in words for the plan."""
    first = _count_deterministic(live)
    reasons = []
    for place, step in enumerate(live):
        if step.is_operation and place < first:
            reasons.append("done to the transform's result")
        elif place < first:
            reasons.append("left to loading, so that pixels stay uint8")
        elif place == first:
            reasons.append(_why_cut_at(step, live[place + 1 :]))
        elif step.is_random:
            reasons.append("random")
        else:
            reasons.append(f"after {live[first].name}")
    return reasons


def _why_cut_at(step: Step, later: Sequence[Step]) -> str:
    if step.spec.multiplies:
        return "would multiply the size"
    if step.is_random:
        return "random"
    would_be_cached, _ = cut([Step(step.name, USER, {"cached": True}), *later], "8-bit")
    more = len(would_be_cached) - 1
    gain = f"it and the {more} after it" if more else "it"
    return f"unknown; if it is deterministic, cached() would store {gain}"


def refuse_live_cached(live: Sequence[Step], why_none_is_stored: str) -> None:
    """Raise if a build would leave a `cached()` step live, and say why.

    `why_none_is_stored` is the reason for a step that nothing in its own pipeline keeps from being stored.
    """
    for place, step in enumerate(live):
        if (name := _cached_within(step)) is None:
            continue
        if not step.is_deterministic:
            why = f"it is inside {step.name}, which runs at load time. Make it a step of the Compose, ahead of that"
        elif (first := _count_deterministic(live)) >= place:
            why = why_none_is_stored
        elif live[first].is_user:
            why = (
                f"it comes after {live[first].name}, which is not known to be deterministic. Wrap that in cached() "
                "too if it is, or move it behind"
            )
        else:
            reason = "would multiply the size" if live[first].spec.multiplies else "is random"
            why = f"it comes after {live[first].name}, which {reason}. Move it ahead of that"
        raise CacheError(f"cached({name}) cannot be stored: {why}, or take it out of cached() to run it live.")


def refuse_unstored(live: Sequence[Step], before: Sequence[Step]) -> None:
    """Raise if the new live steps of a built cache include a `cached()` one.

    An earlier release left such steps live. They are among the live steps `before`, and must be given again.
    """
    names = {step.name for step in before if step.lacks_code}
    calls = {id(part.call) for step in before for part in step.walk() if part.call is not None}
    for step in live:
        own = [part for part in step.walk() if part.is_user]
        was_live = step.name in names or (step in before and all(id(part.call) in calls for part in own))
        if not was_live and (name := _cached_within(step)):
            raise CacheError(
                f"cached({name}) is not among the steps that this cache stores, so it would run at load time. "
                "Build a cache for this pipeline, or take it out of cached() to run it live."
            )


def _cached_within(step: Step) -> str | None:
    """Name a `cached()` step that a step is, or holds."""
    for part in step.walk():
        if part.is_user and part.is_deterministic:
            return part.name
        if part.call is not None and (name := cached_in(part.call)):
            return name
    return None
