"""Linalg ops as loop nests over affine indices. The main class is `nest.Nest`."""
