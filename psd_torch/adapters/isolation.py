"""Keep a training call from disturbing the program that makes it."""

import contextlib
from collections.abc import Iterator

from psd_torch.runtime.devices import keep_current_device
from psd_torch.runtime.overrides import create_lock

_lock = create_lock()


@contextlib.contextmanager
def isolate_training() -> Iterator[None]:
    """Let one thread train at a time, and restore its current GPU afterwards.

    Lightning saves and restores process-wide state, such as warning filters and random generators,
    which overlapping runs would restore in the wrong order.
    """
    with _lock, keep_current_device():
        yield
