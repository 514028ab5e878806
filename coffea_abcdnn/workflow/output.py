"""The output folder. It changes only once a run has succeeded, and never loses a file that is not ours."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.storage import Location, read_json, write_json

__all__ = ["Output", "open_output"]

_WORK = ".abcdnn"
_LAST = "summary.json"
_KIND = "output list"


class Output:
    """`work` is the hidden folder that marks `folder` as a run's, and holds its saved steps."""

    def __init__(self, folder: Path, purpose: str) -> None:
        self.folder, self.work, self._purpose = folder, folder / _WORK, purpose
        self._list, self._ready = self.work / "outputs.json", self.work / "ready.json"
        self._staging = self.work / "staging"

    def claim(self) -> None:
        if (purpose := self._read(self._list).get("purpose", self._purpose)) != self._purpose:
            raise InputError(f"{self.folder} holds other results ({purpose}), which are never overwritten.")

    def holds(self, key: str) -> bool:
        """Whether the outputs were published under `key`, and are all still there unchanged."""
        listed = self._read(self._list)
        return (listed["key"], listed["files"]) == (key, _stamps(self.folder, list(listed["files"])))

    @contextmanager
    def publishing(self, key: str) -> Iterator[Path]:
        """An empty folder, whose files replace the last outputs if the block succeeds."""
        shutil.rmtree(self._staging, ignore_errors=True)
        self._staging.mkdir()
        yield self._staging
        names = [path.relative_to(self._staging).as_posix() for path in self._staging.rglob("*") if path.is_file()]
        ours = self._read(self._list)["files"]
        for name in names:
            above = [self.folder / parent for parent in Path(name).parents]
            taken = [path for path in above if path.is_file()]
            taken += [self.folder / name] if name not in ours and (self.folder / name).exists() else []
            if taken:
                raise InputError(f"{taken[0]} is not from an earlier run, and is in the way. Move it and run again.")
        try:
            write_json(
                self._ready, {"purpose": self._purpose, "key": key, "files": _stamps(self._staging, names)}, _KIND
            )
            self.complete()
        finally:
            self.complete()

    def complete(self) -> None:
        """Move staged outputs into place. It can be cut off and repeated; summary.json goes first and returns last."""
        if not self._ready.exists():
            return
        old, new = self._read(self._list)["files"], self._read(self._ready)["files"]
        if (self._staging / _LAST).exists():
            (self.folder / _LAST).unlink(missing_ok=True)
        for name in old.keys() - new.keys():
            (self.folder / name).unlink(missing_ok=True)
            with suppress(OSError):
                for parent in Path(name).parents[:-1]:
                    (self.folder / parent).rmdir()
        for name in sorted(new, key=lambda name: name == _LAST):
            if (self._staging / name).exists():
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                (self._staging / name).replace(self.folder / name)
        self._ready.replace(self._list)
        shutil.rmtree(self._staging, ignore_errors=True)

    def _read(self, path: Path) -> dict[str, Any]:
        listed = read_json(path, _KIND) if path.exists() else {"key": None, "files": {}}
        files = listed.get("files")
        if "key" not in listed or not isinstance(files, dict) or any(map(_escapes, files)):
            raise InputError(f"{path} is damaged. Write to a new folder.")
        return listed


@contextmanager
def open_output(location: Location, purpose: str) -> Iterator[Output]:
    """Claim a folder that is new or empty, or whose outputs were written for the same `purpose`."""
    if "://" in str(location):
        raise InputError(f"The output must be a local folder, not {location}. `execution.storage` takes a URL.")
    output = Output(Path(location).expanduser().resolve(), purpose)
    if output.folder.is_file():
        raise InputError(f"The output {location} is a file, not a folder.")
    if output.folder.exists() and not output.work.is_dir() and any(output.folder.iterdir()):
        raise InputError(f"{location} holds other files, and is never overwritten. Choose a new or empty folder.")
    try:
        output.work.mkdir(parents=True, exist_ok=True)
        lock = FileLock(output.work / "lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another run is writing to {location}.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {location}: {error.strerror}.") from error
    with lock:
        output.complete()
        output.claim()
        yield output


def _escapes(name: str) -> bool:
    return Path(name).is_absolute() or ".." in Path(name).parts


def _stamps(folder: Path, names: list[str]) -> dict[str, list[int]]:
    found = {name: (folder / name).stat() for name in names if (folder / name).is_file()}
    return {name: [status.st_size, status.st_mtime_ns] for name, status in found.items()}
