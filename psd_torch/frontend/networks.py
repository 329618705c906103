"""Run a frozen ONNX or Hugging Face network. No code from its files is ever executed."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from psd_torch.frontend.network_files import NetworkFiles, require_package
from psd_torch.runtime.checks import check_integer, require_setting
from psd_torch.runtime.seeding import seed_torch

# Keys of config.json that make transformers import other packages or read other weights.
UNSUPPORTED_CONFIG_KEYS = ("quantization_config", "transformers_weights")


class Network(Protocol):
    sample_rate: int | None  # None if the files do not state it

    def __call__(self, waveforms: Tensor, layer: int) -> Tensor:
        """Map `waveforms` (batch, samples) to (batch, frames, dim), on any device."""


def load_network(files: NetworkFiles, device: torch.device) -> Network:
    """Return the network on `device`. All models of a process share one instance."""
    if files.path.is_file():  # the threads of an ONNX session do not survive a fork
        return _load_onnx_network(files, device, os.getpid())
    return _load_transformers_network(files, device)


@functools.cache
def _load_onnx_network(files: NetworkFiles, device: torch.device, process_id: int) -> Network:
    return OnnxNetwork(files.path, device)


@functools.cache
def _load_transformers_network(files: NetworkFiles, device: torch.device) -> Network:
    return TransformersNetwork(files.path, device)


def _resolve_layer(layer: int, count: int) -> int:
    check_integer(-count, count - 1, layer=layer)
    return layer % count


class OnnxNetwork:
    """A graph from (batch, samples) to outputs (batch, dim) or (batch, frames, dim).

    Its layers are its outputs. The sample rate is the metadata property `sample_rate`, if any.
    """

    def __init__(self, path: Path, device: torch.device) -> None:
        require_package("onnxruntime", "export")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        # Spinning threads would compete for cores with the other branches.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        providers: list[Any] = ["CPUExecutionProvider"]
        has_cuda = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
        if device.type == "cuda" and has_cuda:
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index or 0}))
        # From bytes, so that no weights come from files that the checksum does not cover.
        self._session = onnxruntime.InferenceSession(path.read_bytes(), options, providers)
        inputs = self._session.get_inputs()
        require_setting(
            len(inputs) == 1 and len(inputs[0].shape) == 2,
            "network",
            f"{path} must have one input, a waveform of shape (batch, samples)",
        )
        self._input_name = inputs[0].name
        self._is_batched = inputs[0].shape[0] != 1
        rate = self._session.get_modelmeta().custom_metadata_map.get("sample_rate")
        self.sample_rate = None if rate is None else int(rate)

    def __call__(self, waveforms: Tensor, layer: int) -> Tensor:
        outputs = self._session.get_outputs()
        names = [outputs[_resolve_layer(layer, len(outputs))].name]
        batch = np.ascontiguousarray(waveforms.cpu().numpy())
        parts = [batch] if self._is_batched else batch[:, None]
        values = [self._session.run(names, {self._input_name: part})[0] for part in parts]
        frames = torch.from_numpy(np.concatenate(values))
        return frames[:, None] if frames.ndim == 2 else frames


class TransformersNetwork:
    """The encoder of a model of `transformers`. Layer 0 is the input of its first block."""

    def __init__(self, directory: Path, device: torch.device) -> None:
        require_package("transformers", "pretrained")
        import transformers

        config = json.loads((directory / "config.json").read_text())
        for key in UNSUPPORTED_CONFIG_KEYS:
            require_setting(key not in config, "network", f"must not have {key} in config.json")
        require_setting(
            not (directory / "adapter_config.json").exists(), "network", "must not be an adapter"
        )
        options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
        self._preprocess = transformers.AutoFeatureExtractor.from_pretrained(directory, **options)
        self.sample_rate = self._preprocess.sampling_rate
        with seed_torch(), _silence_transformers():
            model, report = transformers.AutoModel.from_pretrained(
                directory,
                use_safetensors=True,
                dtype=torch.float32,
                attn_implementation="eager",  # config.json could name a kernel on the hub
                output_loading_info=True,
                **options,
            )
        # That tensor is used only in training.
        missing = sorted(set(report["missing_keys"]) - {"masked_spec_embed"})
        require_setting(not missing, "network", f"lacks weights, such as {missing[:1]}")
        self._is_whisper, self._device = model.config.model_type == "whisper", device
        encoder = model.get_encoder() if model.config.is_encoder_decoder else model
        self._encoder = encoder.requires_grad_(False).eval().to(device)

    def __call__(self, waveforms: Tensor, layer: int) -> Tensor:
        inputs = self._preprocess(
            list(waveforms.cpu().numpy()),
            sampling_rate=self.sample_rate,
            return_tensors="pt",
            **({"padding": "longest"} if self._is_whisper else {}),
        ).to(self._device)
        if self._is_whisper:
            return self._run_whisper(inputs["input_features"], layer)
        states = self._encoder(**inputs, output_hidden_states=True).hidden_states
        return states[_resolve_layer(layer, len(states))]

    def _run_whisper(self, spectrograms: Tensor, layer: int) -> Tensor:
        """Run the encoder up to `layer`. Its own `forward` accepts only inputs of 30 s."""
        encoder = self._encoder
        block_count = _resolve_layer(layer, len(encoder.layers) + 1)
        states = functional.gelu(encoder.conv2(functional.gelu(encoder.conv1(spectrograms)))).mT
        states = states + encoder.embed_positions.weight[: states.shape[1]]
        for block in encoder.layers[:block_count]:
            states = block(states, None)
        return encoder.layer_norm(states) if block_count == len(encoder.layers) else states


@contextlib.contextmanager
def _silence_transformers() -> Iterator[None]:
    """Suppress the progress bar, and the report of the unused weights of a task's head."""
    from transformers.utils import logging

    with contextlib.ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        if logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        yield
