"""The object file and the header of `memplan build`."""
