"""A mock CUDA device whose tensors hold real values.

Its tensors are CPU tensors whose storage is flagged. As on a GPU, they cannot be mixed with
unflagged tensors, converted to NumPy, sampled from the CPU generator or used after a fork. The mock
counts kernel launches and host synchronisations. A Triton kernel is one launch that returns its
reference implementation's result, and a CUDA graph runs its step with synchronisation forbidden.
Autocast and NCCL are not simulated.
"""

import contextlib
import os
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from psd_torch.model.branch import encode_and_sum
from psd_torch.runtime import dispatch
from psd_torch.sparse.fista import run_fista
from psd_torch.training import graphs

CUDA = torch.device("cuda", 0)
PROPERTIES = {
    Tensor.device.__get__: CUDA,
    Tensor.is_cuda.__get__: True,
    Tensor.is_cpu.__get__: False,
}
SYNCHRONISING_OPS = (
    "_local_scalar",
    "nonzero",
    "unique",
    "bincount",
    "equal",
    "masked_select",
    "_linalg_",
)
UNORDERED_OPS = ("index_add", "scatter_add")  # nondeterministic for floats on a GPU
NO_LAUNCH_OPS = ("empty", "new_empty", "_unsafe_view", "detach", "lift_fresh")
TRITON_KERNELS = {
    "encoder_triton": ("cells_kernel", encode_and_sum),
    "fista_triton": ("fista_kernel", run_fista),
}


@dataclass
class MockGPU:
    launch_count: int = 0
    sync_count: int = 0
    graph_count: int = 0
    capturing: bool = False
    in_backward: bool = False
    intercepting: bool = True
    pid: int = 0

    def record_launch(self):
        assert os.getpid() == self.pid, "CUDA cannot be used in a forked process"
        self.launch_count += 1

    def record_sync(self):
        assert not self.capturing, "cannot synchronise with the device during graph capture"
        self.sync_count += 1

    @contextlib.contextmanager
    def disable_interception(self):
        """Disable interception, so that every tensor behaves as a plain CPU tensor."""
        previous, self.intercepting = self.intercepting, False
        try:
            yield
        finally:
            self.intercepting = previous


def get_storage(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def is_on_gpu(value):
    return isinstance(value, Tensor) and hasattr(get_storage(value), "on_gpu")


def mark_on_gpu(results):
    for value in tree_leaves(results):
        if isinstance(value, Tensor):
            get_storage(value).on_gpu = True
    return results


class OperatorMode(TorchDispatchMode):
    """Validate and count operators on mock GPU tensors, and flag their results."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        keywords, name = keywords or {}, operator.__name__
        with torch._C.DisableTorchFunction():
            tensors = [
                tensor for tensor in tree_leaves((arguments, keywords)) if torch.is_tensor(tensor)
            ]
            results = operator(*arguments, **keywords)
            if not tensors and self.gpu.in_backward:
                return mark_on_gpu(results)  # a zero gradient, which C++ creates on the real device
            if not self.gpu.intercepting or not any(map(is_on_gpu, tensors)) or operator.is_view:
                return results
            on_host = [tensor for tensor in tensors if not is_on_gpu(tensor) and tensor.ndim]
            if name.startswith(("copy_", "set_", "_has_compatible")):
                synchronises = name.startswith("copy_") and bool(on_host)
            elif name.startswith(("index.", "index_put", "_index_put")):
                assert is_on_gpu(arguments[0]), "a CPU tensor cannot be indexed from the GPU"
                synchronises = bool(on_host) or any(
                    tensor.dtype == torch.bool for tensor in tensors[1:]
                )
            else:
                assert not on_host, f"{name} got tensors on two devices"
                assert keywords.get("generator") is None, f"{name} got a CPU generator"
                synchronises = any(fragment in name for fragment in SYNCHRONISING_OPS)
            assert not (name.startswith(UNORDERED_OPS) and tensors[0].is_floating_point()), name
            if not name.startswith(NO_LAUNCH_OPS):
                self.gpu.record_launch()
            if synchronises:
                self.gpu.record_sync()
            return results if name.startswith("copy_") else mark_on_gpu(results)


class Transfer(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, gpu):
        context.gpu = gpu
        with gpu.disable_interception():
            copy = tensor.clone()
        return copy if is_on_gpu(tensor) else mark_on_gpu(copy)

    @staticmethod
    def backward(context, gradient):
        return Transfer.apply(gradient, context.gpu), None


class PlacementMode(TorchFunctionMode):
    """Intercept device queries, tensor creation and transfers between devices."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def move_tensor(self, tensor, to_gpu, non_blocking=False):
        if is_on_gpu(tensor) == to_gpu:
            return tensor
        self.gpu.record_launch()
        if self.gpu.capturing or not non_blocking:
            self.gpu.record_sync()
        return Transfer.apply(tensor, self.gpu)

    def convert_tensor(self, tensor, *arguments, copy=False, **keywords):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **keywords)
        if arguments and is_on_gpu(arguments[0]):
            device = CUDA
        if device is not None and device.type == "meta":
            return tensor.to(device)
        if device is not None:
            tensor = self.move_tensor(tensor, device.type == "cuda", non_blocking)
        return tensor.to(dtype or tensor.dtype, copy=copy)

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        if not self.gpu.intercepting or function is torch._C._nn._parse_to:
            return function(*arguments, **keywords)
        if function in (Tensor.cpu, Tensor.cuda):
            return self.move_tensor(arguments[0], function is Tensor.cuda)
        if function is Tensor.to:
            return self.convert_tensor(*arguments, **keywords)
        keywords.pop("pin_memory", None)
        if torch.device(keywords.get("device") or "cpu").type == "cuda":
            assert keywords.get("generator") is None, "a CPU generator cannot create a GPU tensor"
            created = function(*arguments, **keywords | {"device": "cpu"})
            return self.move_tensor(created, True, function not in (torch.tensor, torch.as_tensor))
        if arguments and is_on_gpu(arguments[0]):
            return self.call_on_gpu(function, arguments, keywords)
        return function(*arguments, **keywords)

    def call_on_gpu(self, function, arguments, keywords):
        if function in PROPERTIES:
            return PROPERTIES[function]
        if function is Tensor.backward:
            with mock.patch.object(self.gpu, "in_backward", True):
                return function(*arguments, **keywords)
        if function in (Tensor.numpy, Tensor.__array__):
            assert keywords.get("force"), "converting a GPU tensor to NumPy requires force=True"
        if function is Tensor.__setitem__ and not torch.is_tensor(arguments[2]):
            arguments = *arguments[:2], arguments[0].new_full((), arguments[2])
        # Internally, these functions create tensors on the real device, or return non-torch data.
        if function in (Tensor.numpy, Tensor.tolist, Tensor.new_tensor, Tensor.__deepcopy__) or (
            function in (Tensor.quantile, torch.isin, torch.block_diag, torch._C._nn.one_hot)
        ):
            self.gpu.record_sync()
            with self.gpu.disable_interception():
                result = function(*arguments, **keywords)
            return mark_on_gpu(result) if torch.is_tensor(result) else result
        return function(*arguments, **keywords)


def create_kernel_loader(gpu, patches):
    """Return a `load_kernel` whose Triton kernels run only their host code.

    The returned values come from the reference implementations.
    """
    load = dispatch.load_kernel

    class Launcher:
        def __getitem__(self, grid):
            return self.launch

        def launch(self, *arguments, **constants):
            tensors = [tensor for tensor in arguments if torch.is_tensor(tensor)]
            assert all(is_on_gpu(tensor) and tensor.is_contiguous() for tensor in tensors)
            gpu.record_launch()

    for name, (kernel, _) in TRITON_KERNELS.items():
        patches.enter_context(mock.patch.object(load(name), kernel, Launcher()))

    def load_kernel(name):
        if name not in TRITON_KERNELS:
            return load(name)

        def run(*arguments):
            with gpu.disable_interception():
                values = TRITON_KERNELS[name][1].__wrapped__(*arguments)
            host_result = load(name).run(*arguments)
            # A result that needs a gradient comes from torch, not from a kernel.
            if host_result is NotImplemented or any(t.requires_grad for t in tree_leaves(values)):
                return host_result
            return mark_on_gpu(values)

        return SimpleNamespace(
            run=run,
            get_variant_key=load(name).get_variant_key,
            create_validation_arguments=load(name).create_validation_arguments,
        )

    return load_kernel


def create_graph_factory(gpu):
    def make_graphed_callables(module, inputs):
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        module(*inputs)  # the warm-up
        with mock.patch.object(gpu, "capturing", True):
            torch.autograd.grad(module(*inputs)[0], parameters)
        gpu.graph_count += 1
        return module

    return make_graphed_callables


@contextlib.contextmanager
def use_mock_gpu():
    """Patch torch to report one GPU, and yield its `MockGPU`."""
    gpu = MockGPU(pid=os.getpid())
    return_values = {
        "device_count": 1,
        "current_device": 0,
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "get_device_capability": (9, 0),
        "get_device_name": "stand-in",
        "get_arch_list": ["sm_80", "sm_90"],
        "get_rng_state_all": [],
        "device_of": contextlib.nullcontext(),
        **dict.fromkeys(["set_device", "set_rng_state_all", "empty_cache"]),
    }
    with contextlib.ExitStack() as patches:
        replacements = [
            *(
                (torch.cuda, name, lambda *_, result=result, **__: result)
                for name, result in return_values.items()
            ),
            (torch.cuda, "make_graphed_callables", create_graph_factory(gpu)),
            (torch._C, "_cuda_clearCublasWorkspaces", lambda: None),
            (torch.optim.Optimizer, "_accelerator_graph_capture_health_check", lambda _: None),
            (torch.optim.Optimizer, "_cuda_graph_capture_health_check", lambda _: None),
            (dispatch, "load_kernel", create_kernel_loader(gpu, patches)),
            (dispatch, "_validated_variants", {}),
            (graphs, "_graph_disabled_devices", set()),
        ]
        for owner, name, value in replacements:
            patches.enter_context(mock.patch.object(owner, name, value, create=True))
        with PlacementMode(gpu), OperatorMode(gpu):
            yield gpu
