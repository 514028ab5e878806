"""Extended ABCD (arXiv:1906.10831) on any grid."""

from coffea_abcdnn.abcd.formula import extended_abcd
from coffea_abcdnn.abcd.stencil import Stencil, check_layout, held_out
from coffea_abcdnn.abcd.yields import Extrapolation

__all__ = ["Extrapolation", "Stencil", "check_layout", "extended_abcd", "held_out"]
