"""How many threads a session may have. The runtime by itself takes every core of the machine."""

from __future__ import annotations

import os
import sys

import joblib
from joblib.parallel import get_active_backend


def available_threads(processes: int = 1) -> int:
    """The cores that this thread may use, if that many `processes` share them.

    joblib and Dask tell their worker processes through the environment. A worker that is not told
    how many others there are gets one core.
    """
    cores = max(1, joblib.cpu_count(only_physical_cores=True) // processes)
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    if limit.isdigit() and int(limit) > 0:
        return min(cores, int(limit))
    return 1 if _in_dask_task() or get_active_backend()[0].nesting_level else cores


def _in_dask_task() -> bool:
    try:
        sys.modules["distributed"].get_worker()
    except (KeyError, ValueError):
        return False
    return True
