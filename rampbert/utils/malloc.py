"""Tune glibc's malloc for training steps, which repeatedly allocate and free the same large tensors."""

import ctypes
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # mallopt's parameters
MADV_HUGEPAGE = 14


def keep_freed_memory(keep: bool) -> None:
    """Keep freed memory in the heap. By default large blocks return to the OS, so every step page-faults them again."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, -1 if keep else 2**26)
    libc.mallopt(M_MMAP_MAX, 0 if keep else 2**16)
    release_freed_memory()
    if keep:
        _grow_heap_in_huge_pages(libc)


def release_freed_memory() -> None:
    """Return the heap's free pages to the OS once, after freeing tensors that no step will allocate again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _grow_heap_in_huge_pages(libc: ctypes.CDLL) -> None:
    """Reserve virtual addresses only: a page uses physical memory once a tensor touches it."""
    page_size = os.sysconf("SC_PAGE_SIZE")
    size = ctypes.c_size_t(os.sysconf("SC_PHYS_PAGES") // 2 * page_size)
    libc.malloc.restype = ctypes.c_void_p
    if address := libc.malloc(size):
        libc.madvise(ctypes.c_void_p(address - address % page_size), size, MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(address))
