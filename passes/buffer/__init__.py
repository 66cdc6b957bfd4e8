"""Passes that reduce the peak of live bytes, on buffers that are not yet planned."""
