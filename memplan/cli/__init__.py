"""The command-line tools `memplan` and `memplan-opt`."""
