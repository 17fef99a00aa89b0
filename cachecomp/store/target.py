"""One split as a build sees it: where its generations are staged, and how one of them becomes current."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from cachecomp.errors import CacheError
from cachecomp.store import integrity, manifest_copies, splits
from cachecomp.store.files import Files, LocalFiles
from cachecomp.store.generation import Generation
from cachecomp.store.location import Location
from cachecomp.store.manifest import MANIFEST, Manifest
from cachecomp.store.output import OutputFolder


class Target:
    """Where one split is published, if that is a plain local folder.

    A build calls the methods in the order in which they stand, all under `lock`. `push.Destination` overrides them for
    remote and compressed caches.
    """

    def __init__(self, where: Location, output: OutputFolder) -> None:
        self.where, self.output = where, output
        self.files: Files = LocalFiles(Path(where))  # Those that readers see.

    def failing_clearly(self) -> contextlib.AbstractContextManager[None]:
        """A context that turns a storage back end's errors into CacheErrors. A local folder needs none."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def lock(self, on_wait: Callable[[], None]) -> Iterator[None]:
        """Keep other builds out, calling `on_wait` if one is running."""
        with self.output.lock(on_wait):
            yield

    def prepare(self) -> None:
        """Finish a commit that was cut short, and choose the generation that the build starts from."""
        output = self.output
        committed = splits.committed(self.files, splits.valid_record(self.files))
        if committed and output.writable:
            output.publish(committed)
        published = committed or output.published()
        if published is None:
            output.start = manifest_copies.recover_manifest(output.files, output.latest())
        elif output.writable:
            output.restore_generation_copy(published)
            output.start = self._uncommitted(published) or published
        else:
            output.start = published

    def _uncommitted(self, published: Manifest) -> Manifest | None:
        """The manifest of a generation that a stopped build had finished but not published, if there is one."""
        name = self.output.latest()
        latest = manifest_copies.read_generation_copy(self.output.files, name) if name != published.generation else None
        return latest if latest and latest.replaces == published.generation else None

    def published(self) -> Manifest | None:
        """The generation that readers get until this build commits."""
        return self.output.published()

    def is_writable(self) -> bool:
        return self.output.writable

    def store(self, generation: Generation) -> Manifest:
        """Put all of the generation's files in place, unseen by readers. Returns the manifest that they will get."""
        if self.output.writable:
            for path, data in integrity.damaged_metadata(generation).items():
                LocalFiles(generation.folder).write(path, data)
        return generation.manifest

    def require_writable(self) -> None:
        """Raise if the cache cannot be written to."""
        if not self.output.writable:
            raise CacheError(f"{self.output.root} needs building, but cannot be written to. Choose another output.")

    def publish(self, manifest: Manifest) -> None:
        """Make a stored generation current, by replacing the root manifest."""
        self.files.write(MANIFEST, manifest.to_json())

    def finish(self, generation: Generation) -> None:
        """Delete the staged files, and the older generations that nobody reads."""
        if self.output.writable:
            self.output.tidy(keep=generation.manifest.generation)
