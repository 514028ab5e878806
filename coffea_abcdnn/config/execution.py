"""Where the work runs."""

import logging
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from coffea_abcdnn.config.base import Section, Text

__all__ = ["Execution"]

log = logging.getLogger(__name__)


class Execution(Section):
    executor: Literal["iterative", "futures", "dask"] | None = None
    workers: Annotated[int, Field(ge=1, le=1024)] | None = None
    scheduler: str | None = None
    chunksize: Annotated[int, Field(ge=1)] = 200_000
    storage: Text | None = None
    skip_bad_files: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.scheduler and self.executor not in (None, "dask"):
            raise ValueError("`scheduler` is the address of a dask cluster, so the executor is dask.")
        if (self.workers or 1) > 1 and (self.scheduler or self.executor == "iterative"):
            log.warning("execution.workers has no effect with a `scheduler` or with `executor: iterative`.")
        return self
