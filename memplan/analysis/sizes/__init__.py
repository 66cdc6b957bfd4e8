"""Symbolic analysis of integers and dimensions. The main class is `inference.Sizes`."""
