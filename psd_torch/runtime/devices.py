"""Selection of the compute device."""

import contextlib
import copy
import logging
import re
import warnings
from collections.abc import Iterator

import torch
from torch import nn

from psd_torch.runtime.checks import InputError, require
from psd_torch.runtime.gpu_support import (
    GPUInfo,
    check_architecture,
    describe_driver_error,
    query_gpus,
)
from psd_torch.runtime.overrides import make_reference_counted, override_attribute

log = logging.getLogger(__name__)


def choose_device(name: str = "auto", local_rank: int = 0) -> torch.device:
    """Select a device and make it the current one, so that no other GPU gets a CUDA context.

    Args:
        name: `cpu`, `cuda`, `gpu`, `cuda:N`, or `auto` for a GPU if one works.
        local_rank: this process's index on its node. Visible GPUs are assigned round-robin.
    """
    match = re.fullmatch(r"(auto|cpu|gpu|cuda)(?::(\d+))?", name)
    if match is None:
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    kind, index_text = match.groups()
    if kind == "cpu":
        return torch.device("cpu")

    gpu_count = count_gpus()
    if not gpu_count:
        require(
            kind == "auto",
            f"device {name} is unavailable: it requires an NVIDIA GPU and a CUDA build of torch. "
            "Use cpu",
        )
        return torch.device("cpu")
    index = local_rank % gpu_count if index_text is None else int(index_text)
    require(index < gpu_count, f"device {name} is unavailable; {gpu_count} GPUs are visible")
    if error_message := check_cuda() or _check_device(index):
        require(kind == "auto", error_message)
        log.warning("Using the CPU, because %s", error_message)
        return torch.device("cpu")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@contextlib.contextmanager
def keep_current_device() -> Iterator[None]:
    """Undo any change of the current GPU by `choose_device`, without initialising CUDA."""
    index = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    try:
        yield
    finally:
        if index is not None:
            torch.cuda.set_device(index)


def get_cpu_module[Module: nn.Module](module: Module) -> Module:
    """Return `module` if it is on the CPU, or else a CPU copy, which is faster for single clips."""
    return module if next(module.buffers()).is_cpu else copy.deepcopy(module).cpu()


def count_gpus() -> int:
    """Return the number of visible NVIDIA GPUs, whether or not this torch build supports them."""
    with warnings.catch_warnings(action="ignore"):
        return torch.cuda.device_count()


def check_cuda() -> str | None:
    """Return an error message if the driver or this torch build supports none of the GPUs.

    Only if `nvidia-smi` lists a supported GPU, or is unavailable, does this try to initialise CUDA.
    It creates no context on any GPU.
    """
    if torch.cuda.is_initialized():
        return None
    gpus = query_gpus()
    errors = [check_architecture(gpu) for gpu in gpus]
    if errors and all(errors):
        return errors[0]
    try:
        with warnings.catch_warnings(action="ignore"):  # torch's own warnings span many lines
            # Not `is_available`: once Lightning is imported, that only counts the GPUs.
            torch.cuda.get_device_capability(0)
    except RuntimeError as error:
        if "NVIDIA driver" in str(error):
            return describe_driver_error(gpus)
        return f"CUDA failed to initialise ({_get_first_line(error)})"
    return None


def _check_device(index: int) -> str | None:
    """Return an error message if a computation fails on the GPU with that `index`."""
    gpu = GPUInfo(torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index))
    if message := check_architecture(gpu):
        return message
    try:
        torch.ones(1, device=torch.device("cuda", index)).add(1).item()
    except RuntimeError as error:
        return f"torch cannot compute on the {gpu.name} ({_get_first_line(error)})"
    return None


def _get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


@make_reference_counted
@contextlib.contextmanager
def hide_cuda() -> Iterator[None]:
    """Make torch's Python code report no GPU, for a computation on the CPU.

    Lightning's `fit`, every optimizer's `step` and `torch.export` initialise CUDA whenever it is
    available, and have no argument against it. Unlike `CUDA_VISIBLE_DEVICES`, which the driver
    reads once, this leaves the GPU usable afterwards.
    """
    with (
        override_attribute(torch.cuda, "is_available", lambda: False),
        override_attribute(torch.cuda, "device_count", lambda: 0),
        warnings.catch_warnings(),
    ):
        # Autograd counts the GPUs in C++, and warns about an old driver.
        warnings.filterwarnings("ignore", "CUDA initialization")
        yield
