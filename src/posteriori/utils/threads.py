"""The shared thread pool for work that releases the GIL, and control over the threads of BLAS."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

Job = TypeVar("Job")
Result = TypeVar("Result")

WORKER_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# BLAS runs a matrix product with up to this many scalar multiplications on one thread.
MAX_SERIAL_MULTIPLICATIONS = 200_000
# The minimum number of columns per chunk in `serial_matmul` that amortizes the overhead per call.
MIN_CHUNK_COLUMNS = 8


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(WORKER_COUNT - 1, "posteriori")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)  # a child inherits the pool but not its threads


def serial_matmul(left: NDArray[Any], right: NDArray[Any]) -> NDArray[Any]:
    """Return `left @ right`, in column chunks too small for BLAS to start threads that would compete with the pool."""
    chunk_columns = max(MAX_SERIAL_MULTIPLICATIONS // left.size, 1)
    if chunk_columns >= right.shape[1] or chunk_columns < MIN_CHUNK_COLUMNS:
        return left @ right
    result = np.empty((len(left), right.shape[1]))
    for start in range(0, right.shape[1], chunk_columns):
        np.matmul(left, right[:, start : start + chunk_columns], out=result[:, start : start + chunk_columns])
    return result


def parallel_map(function: Callable[[Job], Result], jobs: Sequence[Job]) -> list[Result]:
    """Return `[function(job) for job in jobs]`, computed in the thread pool with floating-point warnings disabled.

    The calling thread also runs jobs, so it never waits for a worker to start, and a job may call this function.
    """
    pending_jobs, results = deque(enumerate(jobs)), {}

    def run_pending_jobs() -> None:
        try:
            with np.errstate(all="ignore"):
                while True:
                    try:
                        index, job = pending_jobs.popleft()
                    except IndexError:
                        return
                    results[index] = function(job)
        finally:
            pending_jobs.clear()

    futures = [_get_thread_pool().submit(run_pending_jobs) for _ in range(min(len(jobs), WORKER_COUNT) - 1)]
    run_pending_jobs()
    for future in futures:
        if not future.cancel():
            future.result()
    return [results.pop(index) for index in range(len(jobs))]


@cache
def _get_blas_controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


_blas_limiters: list[Any] = []  # one entry per active `limit_blas_threads` context; the first restores the limits
_blas_limiters_lock = threading.Lock()


@contextmanager
def limit_blas_threads(is_enabled: bool = True) -> Iterator[None]:
    """Limit BLAS and LAPACK to one thread inside the context.

    On small matrices, their threads busy-wait and contend with the thread pool, which can cause a tenfold slowdown.
    Locating the library takes several milliseconds, so a job too small to start those threads passes
    `is_enabled=False`.
    """
    if not is_enabled:
        yield
        return
    with _blas_limiters_lock:
        _blas_limiters.append(None if _blas_limiters else _get_blas_controller().limit(limits=1))
    try:
        yield
    finally:
        with _blas_limiters_lock:
            if limiter := _blas_limiters.pop():
                limiter.restore_original_limits()
