"""Where a drafted recipe and its cache go."""

import os
from pathlib import Path

from cachecomp.errors import CacheError, suggest
from cachecomp.store.output import is_cache
from cachecomp.tools.draft.writer import RecipeWriter


def write_recipe(
    data: str, file: str | None = None, *, force: bool = False, label: str | None = None, encoding: str = "utf-8"
) -> tuple[Path, RecipeWriter]:
    """Write a recipe for an image folder or a table. Returns its path, and the writer with its warnings.

    It is written even if the writer has a `build_error`, so that the user can edit it.
    """
    source = Path(os.path.abspath(os.path.expanduser(data)))
    if not source.exists():
        near = os.listdir(source.parent) if source.parent.is_dir() else []
        raise CacheError(f"There is no file or folder {data}. {suggest(source.name, near) if near else ''}".strip())
    # A linked file keeps its own name, which tells its compression, and its own neighbours.
    source = source.resolve() if source.is_dir() else source.parent.resolve() / source.name
    name = source.name if source.is_dir() else source.name.partition(".")[0]
    recipe = Path(file).expanduser() if file else Path(f"{name or 'recipe'}.yaml")
    if recipe.is_dir() or (recipe.exists() and recipe.samefile(source)):
        raise CacheError(
            f"{recipe} is {'a folder' if recipe.is_dir() else 'the table itself'}. Name a new file with -o."
        )
    if os.path.lexists(recipe) and not force:
        raise CacheError(f"{recipe} exists already. Name another file with -o, or replace it with --force.")
    writer = RecipeWriter(recipe.absolute().parent.resolve())
    if not writer.folder.is_dir():
        raise CacheError(f"There is no folder {recipe.parent} to write {recipe.name} in. Create it, or change -o.")

    writer.comment(
        0, "A cachecomp recipe. `cachecomp plan` shows what it would store, and `cachecomp build` builds it."
    )
    writer.comment(0, "Paths are relative to this file.")
    writer.put(
        0, "output", writer.path(_output(writer.folder, recipe.stem, source)), "Each split gets a folder in here."
    )
    writer.put(0, "format", "npy", "Or zarr.")
    if source.is_dir():
        from cachecomp.tools.draft.folders import draft_folder

        if label is not None:
            raise CacheError("--label is for tables. The labels of images are the names of their folders.")
        draft_folder(writer, source)
    else:
        from cachecomp.tools.draft.table import draft_table

        draft_table(writer, source, label, encoding)
    text = "\n".join([*writer.lines, ""]).encode()
    with recipe.open("wb" if force else "xb") as written:
        written.write(text)
    return recipe, writer


def _output(folder: Path, name: str, source: Path) -> Path:
    """Choose the recipe's `output`: outside the images, where it would count as a class, and clear of other people's
    files.
    """
    first = folder / "cache" / name
    if source in first.resolve().parents or first.parent.is_file():
        first = (source.parent if source in (folder, *folder.parents) else folder) / f"{name}-cache"
    output, number = first, 1
    while output == source or (output.exists() and not _holds_only_caches(output)):
        number += 1
        output = first.with_name(f"{first.name}-{number}")
    return output


def _holds_only_caches(folder: Path) -> bool:
    return folder.is_dir() and all(map(is_cache, folder.iterdir()))
