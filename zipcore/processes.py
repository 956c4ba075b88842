"""Who started this process, signals, and children that never outlive their parent."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


def under_torchrun() -> bool:
    # RANK and WORLD_SIZE alone may be left over from another job, and would give every GPU the same data.
    return "TORCHELASTIC_RUN_ID" in os.environ


def is_first_process() -> bool:
    return not under_torchrun() or os.environ["RANK"] == "0"


def die_with(parent_pid: int) -> None:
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
def holding_stop_signals() -> Iterator[None]:
    """They wait until the block ends. A child that is started meanwhile has to unblock them itself."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)
