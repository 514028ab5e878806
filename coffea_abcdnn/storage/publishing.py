"""The one way in which files reach a user's folder. It loses nothing that it did not write itself, unchanged.

Files are built in a hidden folder and moved into place at the end. A list there holds a hash of each published file,
which tells this package's files from edited ones and from those of others.
"""

import itertools
import logging
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from coffea_abcdnn.core.digest import stream_digest
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.storage.files import Location, read_json, write_json

__all__ = ["WORK", "OutputFolder", "open_output", "publish", "publisher"]

log = logging.getLogger(__name__)

WORK = ".abcdnn"
_LAST = "summary.json"
_KIND = "output list"


class OutputFolder:
    """A locked folder. `work` is its hidden part, which holds the list of published files and any saved steps."""

    def __init__(self, folder: Path, purpose: str | None) -> None:
        self.folder, self.work, self._purpose = folder, folder / WORK, purpose
        self._list, self._ready = self.work / "outputs.json", self.work / "ready.json"
        self._staging = self.work / "staging"

    def has_published(self, path: Path) -> bool:
        """Whether the file at this absolute `path` is in the list, edited since or not."""
        files = self._read(self._list)["files"]
        return path.is_relative_to(self.folder) and path.relative_to(self.folder).as_posix() in files

    def claim(self) -> None:
        """Complete a publication that was cut off, and refuse a folder that serves another purpose."""
        self._complete()
        purpose = self._read(self._list).get("purpose")
        if purpose and self._purpose and purpose != self._purpose:
            raise InputError(f"{self.folder} holds other results ({purpose}), which are never overwritten.")

    @contextmanager
    def publishing(self, replaces: Collection[str] | None = None) -> Iterator[Path]:
        """An empty folder, whose files are published if the block succeeds.

        Earlier files at or under the paths in `replaces`, by default all, go even if no new file has their name.
        """
        shutil.rmtree(self._staging, ignore_errors=True)
        self._staging.mkdir()
        yield self._staging
        staged = (path for path in self._staging.rglob("*") if path.is_file())
        new = {path.relative_to(self._staging).as_posix(): _content(path) for path in sorted(staged)}
        listed = self._read(self._list)
        for name, content in new.items():
            self._check_free(name, content, listed["files"])
        stale = [name for name in listed["files"] if replaces is None or any(map(Path(name).is_relative_to, replaces))]
        files = {name: content for name, content in listed["files"].items() if name not in stale} | new
        try:
            write_json(self._ready, {"purpose": self._purpose or listed.get("purpose"), "files": files}, _KIND)
            self._complete()
        finally:
            self._complete()

    def has_published_under(self, folder: Path) -> bool:
        """Whether the list has a file in this absolute `folder`, which lies within its own."""
        return any(
            Path(name).is_relative_to(folder.relative_to(self.folder)) for name in self._read(self._list)["files"]
        )

    def _check_free(self, name: str, content: str, ours: Collection[str]) -> None:
        path = self.folder / name
        taken = [self.folder / parent for parent in Path(name).parents if (self.folder / parent).is_file()]
        if path.is_dir() or (path.exists() and name not in ours and _content(path) != content):
            taken.append(path)
        if taken:
            raise InputError(f"{taken[0]} is not from an earlier run, and is in the way. Move it and run again.")

    def _complete(self) -> None:
        """Move staged files into place. It can be cut off and repeated; summary.json goes first and returns last."""
        if not self._ready.exists():
            return
        old, new = self._read(self._list)["files"], self._read(self._ready)["files"]
        staged = [name for name in new if (self._staging / name).exists()]
        for name in sorted({*staged, *(old.keys() - new.keys())} & old.keys(), key=lambda name: name != _LAST):
            self._retire(name, old[name], replaced=name in staged)
        for name in sorted(staged, key=lambda name: name == _LAST):
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self._staging / name).replace(self.folder / name)
        self._ready.replace(self._list)
        shutil.rmtree(self._staging, ignore_errors=True)

    def _retire(self, name: str, published: str | list[int], *, replaced: bool) -> None:
        """Delete one of our files, unless it has been edited."""
        path = self.folder / name
        if not path.is_file():
            return
        if _is_unchanged(path, published):
            path.unlink()
            with suppress(OSError):  # The first folder that holds anything else ends it.
                for parent in () if replaced else Path(name).parents[:-1]:
                    (self.folder / parent).rmdir()
        else:
            # Its suffix changes, lest it pass for a current result, or a pattern such as *.parquet read it.
            free = (path.with_name(f"{path.name}.edited-{number}") for number in itertools.count(1))
            kept = path.rename(next(each for each in free if not each.exists()))
            log.warning("%s was edited after it was written. That version is kept as %s.", path, kept.name)

    def _read(self, path: Path) -> dict[str, Any]:
        listed = read_json(path, _KIND) if path.exists() else {"files": {}}
        files = listed.get("files")
        if not isinstance(files, dict) or any(Path(name).is_absolute() or ".." in Path(name).parts for name in files):
            raise InputError(f"{path} is damaged. Write to a new folder.")
        return listed


@contextmanager
def open_output(location: Location, purpose: str | None = None) -> Iterator[OutputFolder]:
    """Lock a local folder. With a `purpose` it must be new or empty, or have been written for the same one."""
    if "://" in str(location):
        raise InputError(f"The output must be a local folder, not {location}. `execution.storage` takes a URL.")
    output = OutputFolder(Path(location).expanduser().resolve(), purpose)
    if output.folder.is_file():
        raise InputError(f"The output {location} is a file, not a folder.")
    if purpose and output.folder.exists() and not output.work.is_dir() and any(output.folder.iterdir()):
        raise InputError(f"{location} holds other files, and is never overwritten. Choose a new or empty folder.")
    try:
        output.work.mkdir(parents=True, exist_ok=True)
        lock = FileLock(output.work / "lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another run is writing to {location}.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {location}: {error.strerror}.") from error
    with lock:
        output.claim()
        yield output


@contextmanager
def publish(folder: Location, replaces: Collection[str] = ()) -> Iterator[Path]:
    """An empty folder, whose files join those of `folder` if the block succeeds.

    Earlier publications at or under the paths in `replaces`, such as "fit/limits.json" or "figures", are removed.
    In a part of a run's folder, such as its fit/, the files join that run's list.
    """
    path = Path(folder).expanduser().resolve()
    owners = (each for each in path.parents if OutputFolder(each, None).has_published_under(path))
    if (root := next(owners, None)) is None or "://" in str(folder):
        with open_output(folder) as output, output.publishing(replaces) as staging:
            yield staging
        return
    inside = path.relative_to(root)
    stale = [(inside / name).as_posix() for name in replaces]
    # A fit's derived files are named from the run's folder.
    stale += [name for name in replaces if Path(name).is_relative_to(inside)]
    with open_output(root) as output, output.publishing(stale) as staging:
        (staging / inside).mkdir(parents=True)
        yield staging / inside


def publisher(path: Path) -> Path | None:
    """The output folder whose list holds a file. What is derived from that file must join the same list."""
    path = path.resolve()
    return next((folder for folder in path.parents if OutputFolder(folder, None).has_published(path)), None)


def _content(path: Path) -> str:
    with path.open("rb") as file:
        return stream_digest(file)


def _is_unchanged(path: Path, published: str | list[int]) -> bool:
    if isinstance(published, list):  # Format 1 listed a file's size and time.
        return published == [path.stat().st_size, path.stat().st_mtime_ns]
    return published == _content(path)
