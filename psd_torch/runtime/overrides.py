"""Temporary changes to process-wide state."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager


@contextlib.contextmanager
def override_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute inside the context. It is not written if it already equals `value`."""
    with contextlib.ExitStack() as stack:
        if (previous := getattr(owner, name)) != value:
            stack.callback(setattr, owner, name, previous)
            setattr(owner, name, value)
        yield


@contextlib.contextmanager
def override_environment(name: str, value: str) -> Iterator[None]:
    """Set an environment variable inside the context."""
    previous = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if previous is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = previous


def create_lock() -> AbstractContextManager[object]:
    """Return a reentrant lock that a forked child gets released, since its holder is not forked."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
    return lock


def make_reference_counted(
    create_context: Callable[[], AbstractContextManager[None]],
) -> Callable[[], AbstractContextManager[None]]:
    """Reference-count a context, so that threads may enter and exit it in any order.

    The first entry enters `create_context()`, and the last exit exits it.
    """
    lock, stack, reference_count = threading.Lock(), contextlib.ExitStack(), 0

    @contextlib.contextmanager
    def enter_context() -> Iterator[None]:
        nonlocal reference_count
        with lock:
            if not reference_count:
                stack.enter_context(create_context())
            reference_count += 1
        try:
            yield
        finally:
            with lock:
                reference_count -= 1
                if not reference_count:
                    stack.close()

    return enter_context
