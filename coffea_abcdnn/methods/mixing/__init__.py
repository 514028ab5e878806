"""Hemisphere mixing as a validated, bias-corrected estimate (arXiv:1810.11854)."""
