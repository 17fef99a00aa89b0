"""Tells the user's own modules from installed packages, and knows a package by its distribution."""

import functools
import importlib.util
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

if TYPE_CHECKING:
    from importlib.metadata import Distribution

_LIBRARIES = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
# Large libraries, each with the distributions that may provide it. Its version alone stands for one: nobody edits it in
# place, and what it requires (CUDA's libraries, sympy, fsspec) does not touch a sample.
_FOUNDATIONS = {name: [name] for name in ("h5py", "numpy", "pandas", "pyarrow", "scipy", "torch", "torchvision")}
_FOUNDATIONS["PIL"] = ["pillow"]
_FOUNDATIONS["cv2"] = [f"opencv{contrib}-python{gui}" for contrib in ("", "-contrib") for gui in ("", "-headless")]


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
            pending += _FOUNDATIONS[package]
        else:
            pending += _providers(package)
            # A reinstall or an edit in place changes the code but not the version.
            versions[f"{package} (source)"] = _source_digest(package)
    while pending:
        name = re.sub(r"[-_.]+", "-", pending.pop()).lower()
        if name in versions or not (headers := _headers(name)):
            continue
        versions[name] = version_of(name) or ""
        if not any(name in names for names in _FOUNDATIONS.values()):
            pending += re.findall(r"^Requires-Dist: *([\w.-]+)(?!.*;.*\bextra\b)", headers, re.MULTILINE)
    return dict(sorted(versions.items()))


def version_of(distribution: str) -> str | None:
    """An installed distribution's version, without the part that names the build, such as `+cu130`."""
    found = re.search(r"^Version: *([^+\s]+)", _headers(distribution), re.MULTILINE)
    return found[1] if found else None


def _headers(name: str) -> str:
    """The text of a distribution's metadata. Parsing all of it would take longer than a small build."""
    import importlib.metadata  # Which workers are spared.

    distribution = next(iter(importlib.metadata.distributions(name=name)), None)
    return _headers_of(distribution) if distribution else ""


def _headers_of(distribution: "Distribution") -> str:
    return (distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or "").partition("\n\n")[0]


def _providers(package: str) -> list[str]:
    """As `importlib.metadata.packages_distributions`, which takes a second."""
    import importlib.metadata

    if _headers(package):  # Usually the names agree, which spares a look at every distribution.
        return [package]
    names = []
    for distribution in importlib.metadata.distributions():
        listed = "\n" + (distribution.read_text("top_level.txt") or distribution.read_text("RECORD") or "") + "\n"
        if any(f"\n{package}{ending}" in listed for ending in ("\n", "/", ".py,")):
            names += re.findall(r"^Name: *(\S+)", _headers_of(distribution), re.MULTILINE)
    return names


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
