"""Hemisphere mixing on arrays: split events, find each half's neighbours, and put new events together."""

from coffea_abcdnn.hemispheres.library import Library
from coffea_abcdnn.hemispheres.sample import Hemispheres

__all__ = ["Hemispheres", "Library"]
