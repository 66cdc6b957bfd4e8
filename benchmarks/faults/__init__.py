"""The faults that `planted_faults.py` injects, and the programs that expose them."""
