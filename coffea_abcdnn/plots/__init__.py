"""Figures. Each function returns its matplotlib Figure."""
