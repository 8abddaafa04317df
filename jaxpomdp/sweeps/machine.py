"""What this process may use of its machine."""

import os
from pathlib import Path

import psutil


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def host_memory() -> int:
    """Bytes available, within a container's limit if there is one."""
    limit = Path("/sys/fs/cgroup/memory.max")
    stated = limit.read_text().strip() if limit.exists() else ""
    available = psutil.virtual_memory().available
    return min(available, int(stated)) if stated.isdigit() else available
