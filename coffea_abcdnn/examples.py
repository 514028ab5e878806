"""The example configs, processors and samples."""

import shutil
from pathlib import Path

from coffea_abcdnn.core.errors import InputError

__all__ = ["copy_examples", "examples_folder"]

_PARTS = ("configs", "processors", "data")


def examples_folder() -> Path:
    """Inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parent
    return package / "_examples" if (package / "_examples").is_dir() else package.parent


def copy_examples(folder: Path) -> None:
    if taken := [part for part in _PARTS if (folder / part).exists()]:
        raise InputError(f"{folder / taken[0]} exists, and is never overwritten. Choose a new or empty folder.")
    for part in _PARTS:
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(examples_folder() / part, folder / part, ignore=ignore, copy_function=shutil.copyfile)
