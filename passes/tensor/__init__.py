"""Passes on tensors, up to bufferization."""
