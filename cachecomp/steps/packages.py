"""Tells the user's own modules from installed packages, and knows a package by its distribution."""

import functools
import importlib.metadata
import importlib.util
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import xxhash

_LIBRARIES = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
# What these require (CUDA's libraries, sympy, fsspec) does not touch a sample, so their own version stands for it.
_FOUNDATIONS = {"PIL": "pillow", "numpy": "numpy", "torch": "torch", "torchvision": "torchvision"}


def is_installed(path: str) -> bool:
    """Whether a file belongs to the standard library or to an installed package."""
    return path.startswith(_LIBRARIES) or f"{os.sep}site-packages{os.sep}" in path


@functools.cache
def release_of(module: str | None) -> str | None:
    """The name and `__version__` of a library's module. None for a module of the user's own."""
    top = (module or "").partition(".")[0]
    path = getattr(sys.modules.get(module or ""), "__file__", None)
    if top == "cachecomp" or (top != "__main__" and (is_installed(path) if path else top in sys.stdlib_module_names)):
        return f"{module} {getattr(sys.modules.get(top), '__dict__', {}).get('__version__', '')}"
    return None


def package_versions(packages: Iterable[str]) -> dict[str, str]:
    """The version of each distribution that provides one of these top-level packages, or that such a one requires."""
    versions: dict[str, str] = {}
    pending: list[str] = []
    for package in sorted(set(packages) - sys.stdlib_module_names - {"cachecomp"}):
        if package in _FOUNDATIONS:
            pending.append(_FOUNDATIONS[package])
        else:
            pending += _providers(package)
            # A reinstall or an edit in place changes the code but not the version.
            versions[f"{package} (source)"] = _source_digest(package)
    while pending:
        name = re.sub(r"[-_.]+", "-", pending.pop()).lower()
        if name in versions or (distribution := _distribution(name)) is None:
            continue
        versions[name] = distribution.version.partition("+")[0]  # The rest names the build, such as `+cu130`.
        if name not in _FOUNDATIONS.values():
            required = [text for text in distribution.requires or () if not re.search(r";.*\bextra\b", text)]
            pending += [re.split(r"[^\w.-]", text)[0] for text in required]
    return dict(sorted(versions.items()))


def _distribution(name: str) -> importlib.metadata.Distribution | None:
    return next(iter(importlib.metadata.distributions(name=name)), None)


def _providers(package: str) -> list[str]:
    if _distribution(package):  # Usually the names agree, which spares a look at every distribution.
        return [package]
    return list(importlib.metadata.packages_distributions().get(package, ()))


def source_files(package: str) -> list[Path]:
    """The Python files of a top-level package or module, found without importing it."""
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # It was made at run time.
        return []
    if spec is None:
        return []
    files = [file for folder in spec.submodule_search_locations or () for file in sorted(Path(folder).rglob("*.py"))]
    return [*files, Path(str(spec.origin))] if spec.has_location else files


def _source_digest(package: str) -> str:
    hasher = xxhash.xxh3_64()
    for file in source_files(package):
        if file.is_file():
            hasher.update(file.read_bytes())
    return hasher.hexdigest()
