"""The digests by which a build tells what is stale. Manifests store their names and values, so both must stay."""

import enum
import json
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import PIL
import xxhash

from cachecomp.compiler.options import BuildOptions
from cachecomp.compiler.toolchain import Toolchain
from cachecomp.sources.keys import Keys, digest, digest_of_paths
from cachecomp.sources.source import IndexedSource, Schema, Source
from cachecomp.steps.fingerprint import fingerprint
from cachecomp.steps.pipeline import Pipeline
from cachecomp.store.manifest import Manifest


class StaleReason(enum.StrEnum):
    """Why a cache is stale. Those of the first group are keys of a manifest's identity, to which sources add theirs."""

    CACHED_STEPS = "cached_steps"
    LIVE_STEPS = "live_steps"
    FORMAT = "format"
    VERSION = "version"
    SKIPPING = "skipping"
    OWN_CODE = "own_code"
    PACKAGES = "packages"
    PILLOW_SETUP = "pillow_setup"
    PILLOW_LIMITS = "pillow_limits"
    LOADER = "loader"
    FILES = "files"
    PATHS = "paths"
    ROOT = "root"
    DEPENDS_ON = "depends_on"
    ARGUMENTS = "arguments"
    NONCE = "nonce"  # A random number that stands for data which the source cannot account for.
    MEMO = "memo"  # Names the one object that the rows are right for, since it holds what its files used to say.

    FORMAT_VERSION = "format_version"
    OPAQUE_CODE = "opaque_code"
    DEPENDENCIES = "dependencies"
    UNSEEN = "unseen"  # The dataset gets data where no build can watch it.
    ROWS = "rows"  # A row that was made again came out otherwise.
    SKIPPED = "skipped"  # A skipped row loads now.
    CHECKSUM = "checksum"
    NO_INFO = "no_info"  # As a key, it marks rows from format version 1, which did not store the `info` of images.


class Change(NamedTuple):
    """One thing that differs from the previous build."""

    reason: str  # A StaleReason, or the name of one of the source's digests.
    example: str = ""


def build_identity(
    source: Source, pipelines: Sequence[Pipeline], toolchain: Toolchain, options: BuildOptions
) -> dict[str, str]:
    """The part of a manifest's identity that the compiler gives, apart from the keys of the rows."""
    identity = {
        StaleReason.CACHED_STEPS: _cached_steps(pipelines),
        StaleReason.LIVE_STEPS: digest([pipeline.record() for pipeline in pipelines]),
        StaleReason.FORMAT: f"{options.format} {options.compression or ''}".strip(),
        StaleReason.VERSION: digest(options.version),
        StaleReason.SKIPPING: _skipping(pipelines, toolchain) if options.on_error == "skip" else "",
        StaleReason.OWN_CODE: toolchain.own_code,
        StaleReason.PACKAGES: digest(toolchain.versions),
        StaleReason.PILLOW_SETUP: toolchain.pillow_setup,
        StaleReason.PILLOW_LIMITS: json.dumps(toolchain.leniency),
    }
    if options.arguments:
        identity[StaleReason.ARGUMENTS] = fingerprint(options.arguments)
    if files := [field for field in source.indexed.values() if field.paths]:
        identity[StaleReason.LOADER] = digest([field.fingerprint() for field in files])
        identity[StaleReason.PATHS] = digest([digest_of_paths(field.paths or ()) for field in files])
    if roots := [_root(field.paths) for field in files if field.paths and field.reader.own_code]:
        identity[StaleReason.ROOT] = digest_of_paths(roots)
    return {reason.value: value for reason, value in identity.items()}


def keys_identity(source: Source, keys: Mapping[str, Keys]) -> dict[str, str]:
    """The part that stands for the files' contents. While some keys are unknown, it equals that of no build."""
    digests = [xxhash.xxh3_128_digest(keys[name].tobytes()) for name, field in source.indexed.items() if field.paths]
    return {StaleReason.FILES.value: digest(digests)} if digests else {}


def steps_fingerprint(
    name: str, field: IndexedSource, schema: Schema, pipelines: Sequence[Pipeline], options: BuildOptions
) -> str:
    """A digest of an indexed field's loader and cached steps. In format version 1, it was the whole fingerprint."""
    planar = schema.input == "unknown" and [pipeline.members for pipeline in pipelines if pipeline.takes_pixels]
    resizes = any(p.max_short_side or any(step.is_resize for step in p.cached) for p in pipelines)
    pillow = PIL.__version__.rpartition(".")[0] if resizes else ""
    return digest(name, field.fingerprint(), _cached_steps(pipelines), pillow, options.version, planar)


def identity_changes(before: Mapping[str, str], now: Mapping[str, str]) -> list[Change]:
    """The keys whose digests differ, or else those that are gone."""
    differing = [key for key in now if before.get(key) != now[key]]
    gone = [key for key in before if key not in now and key != StaleReason.NO_INFO]
    return [Change(key) for key in differing or gone]


def lacks_image_info(manifest: Manifest) -> bool:
    """Whether a generation has rows from format version 1."""
    return manifest.format_version == 1 or StaleReason.NO_INFO in manifest.identity


def agrees_with_version_1(before: Mapping[str, str], now: Mapping[str, str]) -> bool:
    """Whether an identity of format version 1, whose keys are phrases such as "the live steps", still holds."""
    phrases = {key: value for key, value in before.items() if "Pillow" not in key}
    return all(now.get(key.removeprefix("the ").replace(" ", "_")) == value for key, value in phrases.items())


def _cached_steps(pipelines: Sequence[Pipeline]) -> str:
    records = [pipeline.record() for pipeline in pipelines if pipeline.cached or pipeline.max_short_side]
    return digest([(record.members, record.keywords, record.cached, record.max_short_side) for record in records])


def _skipping(pipelines: Sequence[Pipeline], toolchain: Toolchain) -> str:
    """A digest of what decides whether a file is skipped, besides its content and how rows are made."""
    resizes = [step.args for pipeline in pipelines for step in pipeline.live if step.is_resize]
    return digest(toolchain.leniency, resizes)


def _root(paths: Sequence[str]) -> str:
    return os.path.commonpath([os.path.abspath(min(paths)), os.path.abspath(max(paths))])
