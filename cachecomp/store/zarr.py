"""The metadata that makes a generation's folder a Zarr v3 group."""

from pathlib import Path, PurePosixPath

from cachecomp.store.manifest import Field, Manifest


def chunk_path(folder: str, number: int, rank: int | None) -> str:
    """`rank` is None for unequal rows. They would straddle the chunks of one flat array, so each shard is an array."""
    return f"{folder}/{number:05}/c.0" if rank is None else f"{folder}/c.{number}{'.0' * rank}"


def metadata_paths(manifest: Manifest) -> list[str]:
    folders = {folder for shard in manifest.shards for folder in PurePosixPath(shard.path).parents}
    return sorted(str(folder / "zarr.json") for folder in folders if manifest.format == "zarr")


def write_metadata(manifest: Manifest, shards: Path, target: Path) -> None:
    """For the uncompressed shards in one folder, into that folder or another."""
    import zarr
    from zarr.codecs import ZstdCodec

    def array(field: Field, name: PurePosixPath, shape: tuple[int, ...], chunks: tuple[int, ...]) -> None:
        zarr.create_array(
            target / name,
            shape=shape,
            chunks=chunks,
            dtype=field.leaf.stored,
            compressors=ZstdCodec() if manifest.compression else None,
            chunk_key_encoding={"name": "default", "separator": "."},
        )

    zarr.create_group(target)
    for field in (*manifest.fields.values(), *manifest.extras.values()):
        if field.index:
            zarr.create_group(target / PurePosixPath(field.shards[0].path).parts[0])
        for shard in field.shards if field.index else ():
            chunk = (shards / shard.path).stat().st_size // field.itemsize
            array(field, PurePosixPath(shard.path).parent, (shard.size // field.itemsize,), (chunk,))
        equal = field.index or field
        shape = tuple(each or 0 for each in equal.shape)
        rows = manifest.rows_of(equal)
        array(equal, PurePosixPath(equal.shards[0].path).parent, (rows, *shape), (equal.shard_rows, *shape))
