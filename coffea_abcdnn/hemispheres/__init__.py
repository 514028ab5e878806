"""Hemisphere mixing on arrays: split events, find each half's neighbours, and put new events together."""

from coffea_abcdnn.hemispheres.library import Library
from coffea_abcdnn.hemispheres.sample import Hemispheres
from coffea_abcdnn.hemispheres.writing import write_events

__all__ = ["Hemispheres", "Library", "write_events"]
