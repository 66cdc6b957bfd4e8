"""Ownership analysis: which values refer to each allocation, and where it is freed."""
