"""A whole config: an analysis and its method."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import Field, SerializeAsAny, ValidationError, field_validator, model_validator

from coffea_abcdnn.config.analysis import AnalysisSettings
from coffea_abcdnn.config.reading import explain, read_yaml
from coffea_abcdnn.methods import DEFAULT, Method, method_named

__all__ = ["Config", "ConfigLike"]


class Config(AnalysisSettings):
    """A checked config. Make one with `Config.load`; docs/config.md describes the keys."""

    method: SerializeAsAny[Method] = Field(DEFAULT, validate_default=True)

    @classmethod
    def load(cls, source: "ConfigLike") -> "Config":
        """Read and check a config.

        Args:
            source: A YAML file, whose folder anchors its relative paths, or a mapping of the same keys.

        Returns:
            The config, with every default filled in.
        """
        if isinstance(source, Config):
            return source
        path = None if isinstance(source, Mapping) else Path(source).expanduser()
        try:
            config = cls.model_validate(read_yaml(path) if path else source)
        except ValidationError as error:
            raise explain(error, str(path or "config")) from None
        if path:
            config._folder = path.absolute().parent
        return config

    def record(self) -> dict[str, Any]:
        """Describe the config for summary.json.

        Returns:
            Every setting, as plain data. A processor that was given as an object appears by its name.
        """
        processor = self.processor
        if callable(processor) or hasattr(processor, "process"):
            processor = getattr(processor, "__name__", type(processor).__name__)
        samples = {name: {"fileset"} for name, sample in self.samples.items() if isinstance(sample.fileset, dict)}
        return {**self.model_dump(mode="json", exclude={"processor": True, "samples": samples}), "processor": processor}

    @field_validator("method", mode="before")
    @classmethod
    def _method_by_name(cls, given: Any) -> Any:
        given = {"name": given} if isinstance(given, str) else given
        if not isinstance(given, Mapping):
            return given
        name = str(given.get("name") or "").strip().lower()
        return method_named(name).model_validate({**given, "name": name})

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        self.method.check_inputs(self)
        return self


ConfigLike = Config | Mapping[str, Any] | str | os.PathLike[str]
