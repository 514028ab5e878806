"""Closure tests in held-out regions, their verdict, and the uncertainty that they add."""

from coffea_abcdnn.validation.assessment import Assessment, SignalRegion
from coffea_abcdnn.validation.comparison import HeldOut
from coffea_abcdnn.validation.nonclosure import widened
from coffea_abcdnn.validation.verdict import Check, Validation, validate

__all__ = ["Assessment", "Check", "HeldOut", "SignalRegion", "Validation", "validate", "widened"]
