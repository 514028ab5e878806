"""The settings of `method: abcdnn`."""

from typing import Literal

__all__ = ["Normalisation", "Source", "Transform"]

Transform = Literal["both", "morph", "reweight"]
Source = Literal["data", "simulation", "transfer"]
Normalisation = Literal["abcd", "simulation"]
