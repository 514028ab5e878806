"""The settings of `method: mixing`."""

from typing import Literal

from coffea_abcdnn.config.base import Section

__all__ = ["Mixing"]


class Mixing(Section):
    name: Literal["mixing"] = "mixing"
