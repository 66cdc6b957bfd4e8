"""The C library of this process."""

import ctypes
import mmap
import os
import platform

LIBC = ctypes.CDLL("ucrtbase" if os.name == "nt" else None)
LIBC.malloc.restype, LIBC.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
LIBC.free.restype, LIBC.free.argtypes = None, [ctypes.c_void_p]

SA_SIGINFO = 4
_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs; Python's `mmap` does not name it
_MXCSR_INDEX = 7  # of the 32-bit words of `fenv_t` on x86-64
_MXCSR_STATUS_BITS = 0x3F


class SignalAction(ctypes.Structure):
    """`struct sigaction` of glibc and musl, on x86-64 and AArch64."""

    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class SignalInfo(ctypes.Structure):
    """The start of Linux's `siginfo_t`. `code` is positive if the kernel sent the signal."""

    _fields_ = (
        ("number", ctypes.c_int),
        ("errno", ctypes.c_int),
        ("code", ctypes.c_int),
        ("address", ctypes.c_size_t),
    )


def get_float_mode() -> int:
    """The control bits of MXCSR on x86-64, or FPCR on AArch64, from Linux's `fenv_t`."""
    environment = (ctypes.c_uint32 * 8)()
    LIBC.fegetenv(environment)
    return (
        environment[_MXCSR_INDEX] & ~_MXCSR_STATUS_BITS
        if platform.machine() == "x86_64"
        else environment[0]
    )


def replace_with_zero_pages(address: int, size: int, protection: int) -> bool:
    """Maps anonymous memory over an existing mapping, and returns whether that succeeded."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANON | _MAP_FIXED
    LIBC.mmap.restype = ctypes.c_void_p
    extent = ctypes.c_void_p(address), ctypes.c_size_t(size)
    return LIBC.mmap(*extent, protection, flags, -1, ctypes.c_int64(0)) == address
