"""Passes that assign buffers to storages and release them."""
