"""The results of finished steps, each under a hash of all that it depends on."""

import logging
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from coffea_abcdnn import storage
from coffea_abcdnn.core.digest import digest
from coffea_abcdnn.core.errors import InputError

__all__ = ["Cache", "code_digest"]

log = logging.getLogger(__name__)

_KIND = "step"
_PACKAGE = Path(__file__).parents[1]
_PRESENTATION = ("cli.py", "result.py", "result", "report", "plots", "fit", "examples.py", "_examples")


@cache
def code_digest(*, presentation: bool = False) -> str:
    """Of this package's source: with `presentation`, also of the parts that only show results."""
    files = sorted(path for path in _PACKAGE.rglob("*") if path.suffix in (".py", ".html", ".css"))
    return digest(
        [
            path.read_bytes()
            for path in files
            if presentation or path.relative_to(_PACKAGE).parts[0] not in _PRESENTATION
        ]
    )


class Cache:
    """A folder at any URL. With None it keeps nothing."""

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
