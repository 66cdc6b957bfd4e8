"""Assigns offsets to buffers, given sizes and lifetimes. Imports no xDSL, llvmlite or numba."""

from memplan.packing.model import Buffer, InvalidBufferError, Packing
from memplan.packing.packer import pack

__all__ = ["Buffer", "InvalidBufferError", "Packing", "pack"]
