"""Use torch's global random generator without changing its state for the caller."""

import contextlib
from collections.abc import Iterator

import torch

from psd_torch.runtime.overrides import create_lock

_lock = create_lock()


@contextlib.contextmanager
def seed_torch(seed: int = 0) -> Iterator[None]:
    """Seed the CPU generator inside the context, which only one thread may be in at a time."""
    with _lock, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
