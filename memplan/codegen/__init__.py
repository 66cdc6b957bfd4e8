"""Generates LLVM IR and machine code from planned IR."""
