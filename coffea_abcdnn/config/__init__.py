"""The settings of a run. Reading and checking them imports neither torch nor coffea."""

from coffea_abcdnn.config.run import Abcd, Abcdnn, Config, ConfigLike, Execution, Feature
from coffea_abcdnn.config.samples import Role, Sample

__all__ = ["Abcd", "Abcdnn", "Config", "ConfigLike", "Execution", "Feature", "Role", "Sample"]
