"""Process-wide settings: torchrun's environment, stop signals, the allocator and the CPU kernel cache."""

import ctypes
import os
import platform
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h
_TRAINING_KERNELS = 4096  # oneDNN's default of 1,024 is fewer than the shapes that bf16 training meets


def under_torchrun() -> bool:
    # RANK and WORLD_SIZE alone may be left over from another job, and would give every GPU the same data.
    return "TORCHELASTIC_RUN_ID" in os.environ


def is_first_process() -> bool:
    return not under_torchrun() or os.environ["RANK"] == "0"


def count_cores() -> int:
    """Those that this process may run on, which a scheduler can limit."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_exit(status: int) -> str:
    return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"


def exit_with_parent(parent_pid: int) -> None:
    """Exit when the parent does, even if it is killed."""

    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def on_stop_signals(action: Callable[[], object]) -> Iterator[None]:
    previous = {number: signal.signal(number, lambda *_: action()) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def blocking_stop_signals() -> Iterator[None]:
    """Delay stop signals until the block ends. A child started meanwhile inherits the mask, and must unblock them."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def set_cpu_kernel_cache(num_kernels: int) -> None:
    """Call this before the first matrix product, when oneDNN reads it. A value set by the user wins."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(num_kernels))


def tune_for_training() -> None:
    """Keep more CPU kernels, and on glibc keep freed memory, which the next micro-batch would fault in again."""
    set_cpu_kernel_cache(_TRAINING_KERNELS)
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
