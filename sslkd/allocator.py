"""Settings for glibc's allocator, which it reads only when a process starts.

A step on a CPU maps gigabytes of scratch memory afresh. With small pages, that costs a third of its
time. The command line restarts itself with these settings; importing sslkd changes nothing.
"""

import os
import platform

TUNABLES = (
    "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=33554432"
    ":glibc.malloc.trim_threshold=1073741824"
)


def get_allocator_environment() -> dict[str, str]:
    """What to add to the environment of a new process: nothing, if it has such settings."""
    is_needed = platform.system() == "Linux" and "GLIBC_TUNABLES" not in os.environ
    return {"GLIBC_TUNABLES": TUNABLES} if is_needed else {}
