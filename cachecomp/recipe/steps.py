"""The `transforms` of a recipe, and the user's own code that a recipe names."""

import functools
import importlib
import inspect
import os
import sys
from typing import Any

from cachecomp.errors import suggest
from cachecomp.recipe.yaml_document import Place, YamlDocument
from cachecomp.steps.adapters.torchvision import V2, compose, torchvision_classes
from cachecomp.steps.adapters.user import cached
from cachecomp.steps.registry import USER
from cachecomp.steps.restore import restore
from cachecomp.steps.step import Step


def imported(document: YamlDocument, place: Place, reference: str) -> Any:
    """Import what `package.module:Name` names. Modules beside the recipe are found too."""
    module_name, _, name = reference.partition(":")
    if not module_name or not name:
        raise document.error(place, f"expected package.module:Name, not {reference!r}")
    if (folder := os.fspath(document.path.resolve().parent)) not in sys.path:
        sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        found = importlib.import_module(module_name)
    except Exception as error:
        raise document.error(place, f"cannot import {module_name}: {error!r}") from error
    for part in name.split("."):
        if not hasattr(found, part):
            public = [member for member in dir(found) if not member.startswith("_")]
            raise document.error(place, f"{module_name} has no {name!r}. {suggest(part, public)}")
        found = getattr(found, part)
    return found


def pipeline(document: YamlDocument, place: Place, entries: Any) -> list[Any]:
    """Make the transform objects for a list of steps."""
    if not isinstance(entries, list):
        raise document.error(place, "expected a list of steps, each on a line that begins with `- `")
    return [_step(document, (*place, number), entry) for number, entry in enumerate(entries)]


def _step(document: YamlDocument, place: Place, entry: Any) -> Any:
    if isinstance(entry, list) and entry:
        return compose(pipeline(document, place, entry))
    if not isinstance(entry, str | dict) or (isinstance(entry, dict) and len(entry) != 1):
        raise document.error(place, "a step is `Name` or `Name: {argument: value}`. Indent its arguments further")
    if isinstance(entry, dict):
        ((name, given),) = entry.items()
        place = (*place, name)
    else:
        name, given = entry, None
    classes = torchvision_classes(V2)
    if ":" not in name and name not in classes:
        raise document.error(place, f"unknown transform {name!r}. {suggest(name, classes)}")
    factory = classes.get(name) or imported(document, place, name)
    args = dict(given) if isinstance(given, dict) else {}
    store = args.pop("cached", False) if ":" in name else False
    if not isinstance(store, bool):
        raise document.error((*place, "cached"), f"expected true or false, not {store!r}")
    try:
        args = _checked(document, place, factory, args, None if isinstance(given, dict) else given)
        if ":" in name:
            if isinstance(factory, type):
                step = factory(**args)
            else:
                step = functools.partial(factory, **args) if args else factory
            if not callable(step):
                raise TypeError("it cannot be called")
            return cached(step) if store else step
        if "transforms" in args:
            parts = pipeline(document, (*place, "transforms") if isinstance(given, dict) else place, args["transforms"])
            args["transforms"] = [Step("", USER, call=part) for part in parts]
        return restore(Step(name, V2, args))
    except (TypeError, ValueError, KeyError, IndexError) as error:
        raise document.error(place, f"{name}: {error}") from None


def _checked(document: YamlDocument, place: Place, factory: Any, args: dict[str, Any], first: Any) -> dict[str, Any]:
    """Check a step's arguments against its signature. `first` is a lone value, as in `Resize: 256`."""
    if not args and first is None:
        return args
    parameters = list(inspect.signature(factory).parameters.values())[0 if isinstance(factory, type) else 1 :]
    names = [given.name for given in parameters if given.kind not in (given.VAR_POSITIONAL, given.VAR_KEYWORD)]
    if first is not None:
        return {next(iter(names), "argument"): first}
    is_open = len(names) < len(parameters) and not factory.__module__.startswith("torchvision")
    for key in args:
        if key not in names and not is_open:
            choices = suggest(key, names) if names else "It takes none."
            hint = " Write lists in square brackets." if key.endswith(")") else ""
            raise document.error((*place, key), f"{factory.__name__} has no argument {key!r}. {choices}{hint}")
    return args
