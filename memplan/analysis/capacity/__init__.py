"""The peak usage of a memory space, and its check against the capacity."""
