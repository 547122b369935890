"""Keeping freed memory for the next batch. By default glibc returns it, and faulting it in again costs a tenth."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3  # from malloc.h


def keep_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, megabytes in {_M_TRIM_THRESHOLD: 256, _M_TOP_PAD: 64, _M_MMAP_THRESHOLD: 32}.items():
            ctypes.CDLL(None).mallopt(option, megabytes << 20)
