"""What a run saves for a later one.

Nothing can know all that a user's processor reads. So what depends on it is only a checkpoint, which lets an
unfinished run go on and is deleted when the run ends. The later steps are kept under a hash of their input's content.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from coffea_abcdnn import storage
from coffea_abcdnn.core.digest import digest
from coffea_abcdnn.core.errors import InputError

__all__ = ["SavedValues", "StepFinished", "Steps", "code_digest"]

log = logging.getLogger(__name__)

R = TypeVar("R")

_KIND = "step"
_PACKAGE = Path(__file__).parents[1]
_PRESENTATION = ("cli.py", "report", "plots", "fit", "examples.py", "_examples")


class StepFinished(Exception):
    """Ends a run that was asked for one step."""


@cache
def code_digest() -> str:
    """Of this package's source, but for the parts that only show results."""
    files = sorted(_PACKAGE.rglob("*.py"))
    return digest([path.read_bytes() for path in files if path.relative_to(_PACKAGE).parts[0] not in _PRESENTATION])


class SavedValues:
    """Plain data by key, in a folder at any URL. With None it keeps nothing."""

    def __init__(self, folder: str | None) -> None:
        self._folder = folder
        self._used: set[str] = set()

    def url(self, key: str) -> str | None:
        """Where `key` is kept. Asking marks it as still in use."""
        self._used.add(key)
        return self._folder and f"{self._folder}/{key}"

    def keys(self) -> set[str]:
        if self._folder is None or not storage.exists(self._folder):
            return set()
        system, path = storage.filesystem(self._folder)
        return {name.rsplit("/", 1)[-1] for name in system.ls(path, detail=False)}

    def load(self, key: str) -> list[Any]:
        """The value as a list of one, or an empty list if it is absent or damaged."""
        url = self.url(key)
        if url is None or not storage.exists(url):
            return []
        try:
            return [storage.load(url, _KIND)]
        except InputError:
            log.warning("A saved step is damaged, and is redone.")
            return []

    @staticmethod
    def save(url: str | None, value: object) -> None:
        if url is not None:
            storage.save(url, value, _KIND)

    def prune(self) -> None:
        """Delete what this run has not asked for."""
        for key in self.keys() - self._used:
            system, path = storage.filesystem(f"{self._folder}/{key}")
            with suppress(OSError):  # The results are whole by now, and leftovers only take room.
                system.rm(path, recursive=True)

    def clear(self) -> None:
        if self._folder is not None and storage.exists(self._folder):
            system, path = storage.filesystem(self._folder)
            system.rm(path, recursive=True)


class Steps:
    """The steps of one run.

    Args:
        work: A local folder for what is saved, or None to save nothing.
        last: The step to stop after.
        fresh: Whether to reuse nothing.
    """

    def __init__(self, work: Path | None, last: str | None, *, fresh: bool) -> None:
        self.last, self._fresh, self._redone = last, fresh, False
        self._held: dict[str, list[Any]] = {}
        self.saved = SavedValues(str(work / "steps") if work else None)

    def keep(self, inputs: object, compute: Callable[[], R], within: SavedValues | None = None) -> R:
        """Compute something, unless an earlier run did.

        Args:
            inputs: All that the result depends on, as plain data: the events themselves, and the settings.
            compute: Returns plain data.
            within: Where to save it, if not with the steps that outlast the run.

        Returns:
            What `compute` returns, or returned for equal `inputs` in this version of the package.
        """
        saved, key = within or self.saved, digest(inputs, code_digest())
        values: list[R] = self._held.get(key) or ([] if self._fresh else saved.load(key))
        if not values:
            values, self._redone = [compute()], True
            saved.save(saved.url(key), values[0])
        self._held[key] = values
        return values[0]

    def compact(self, results: Sequence[Path]) -> None:
        """Let the kept steps read from these published files the events that those hold too."""
        for key in self.saved.keys() & self._held.keys():
            storage.borrow(Path(str(self.saved.url(key))), results)

    def mark_redone(self) -> None:
        """Say that the current step has done work of its own."""
        self._redone = True

    def finish(self, name: str) -> None:
        """End the step `name`, and the run too if that was the one to stop after."""
        log.info("%s: %s", name, "done" if self._redone else "reused")
        self._redone = False
        if name == self.last:
            raise StepFinished
