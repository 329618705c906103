"""Split signals of any length into overlapping chunks, and compute the chunks in batches.

Every part of the extractor has a bounded context. A chunk that carries that context on both sides
therefore gives exactly the outputs of the whole signal, so long files, streams and batches of
unequal clips all run through the same code.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from psd_torch.audio.sources import SourceMetadata
from psd_torch.runtime.integer_math import ceil_div


class ChunkSpec(NamedTuple):
    """How to split a signal. An input is a sample, or a row of a cached spectrogram."""

    hop: int  # inputs for each output
    context: int  # inputs that an output needs on each side of its own
    max_outputs: int  # per chunk


@dataclass(frozen=True)
class Computation:
    """A function of chunks, and how they must be split and padded for it."""

    # Inputs (batch, length, ...) and their lengths (batch,) -> tensors (batch, outputs, ...).
    compute: Callable[..., list[Tensor]]
    chunk_spec: ChunkSpec
    get_padded_length: Callable[[int], int]
    prepare: Callable[[], None] | None = None  # loads shared state once, before workers fork
    # False computes each chunk alone on a CPU, so that rounding never depends on other signals.
    batched: bool = True
    # If positive, `compute` works on fixed blocks of this many inputs. It then has the keyword
    # `starts`: the index of each chunk's first input in its signal.
    block_length: int = 0


@dataclass
class Chunk:
    blocks: list[Tensor]  # concatenated along the first axis, they are the input
    keep: slice  # the outputs that are not context
    end: int  # the inputs of the whole signal up to the end of this chunk
    last: bool
    metadata: SourceMetadata = SourceMetadata()  # the reader's; set on the last chunk

    def __len__(self) -> int:
        return sum(len(block) for block in self.blocks)


class ChunkResult(NamedTuple):
    """The outputs of a `Chunk`, without those of its context. Other fields are the chunk's."""

    outputs: list[Tensor]  # each (outputs, ...)
    end: int
    last: bool
    metadata: SourceMetadata


class Chunker:
    """Consume a signal block by block, and yield each chunk once its context has arrived."""

    def __init__(self, spec: ChunkSpec) -> None:
        self.spec = spec
        self.input_count = 0
        self._buffer: list[Tensor] = []
        self._buffer_length = 0
        self._emitted = 0  # outputs at the start of the buffer that an earlier chunk covered

    def push(self, block: Tensor) -> Iterator[Chunk]:
        self._buffer.append(block)
        self._buffer_length += len(block)
        self.input_count += len(block)
        hop, context = self.spec.hop, max(self.spec.context, 1)
        while (self._buffer_length - context) // hop - self._emitted >= self.spec.max_outputs:
            stop = self._emitted + self.spec.max_outputs
            inputs = self._buffer[0] if len(self._buffer) == 1 else torch.cat(self._buffer)
            length = stop * hop + context
            end = self.input_count - self._buffer_length + length
            chunk = Chunk([inputs[:length]], slice(self._emitted, stop), end, last=False)
            self._emitted = min(stop, ceil_div(context, hop))
            self._buffer = [inputs[(stop - self._emitted) * hop :]]
            self._buffer_length = len(self._buffer[0])
            yield chunk

    def finish(self, metadata: SourceMetadata | None = None) -> Chunk:
        keep = slice(self._emitted, ceil_div(self._buffer_length, self.spec.hop))
        return Chunk(self._buffer, keep, self.input_count, True, metadata or SourceMetadata())


def split_into_chunks(blocks: Iterable[Tensor], spec: ChunkSpec) -> Iterator[Chunk]:
    """Yield the chunks of one signal. The last gets the metadata that a generator returns."""
    chunker, iterator = Chunker(spec), iter(blocks)
    while True:
        try:
            block = next(iterator)
        except StopIteration as stop:
            yield chunker.finish(stop.value)
            return
        yield from chunker.push(block)


def compute_chunks(
    computation: Computation, chunks: Sequence[Chunk], device: torch.device, to_cpu: bool = False
) -> list[ChunkResult]:
    """Pad `chunks` on the CPU into one batch, and compute it on `device`.

    Args:
        to_cpu: whether to copy the outputs back to the CPU.
    """
    lengths = [len(chunk) for chunk in chunks]
    shape = len(chunks), computation.get_padded_length(max(lengths)), *chunks[0].blocks[0].shape[1:]
    pinned = device.type == "cuda"
    batch = torch.empty(shape, dtype=torch.float32, device="cpu", pin_memory=pinned)
    for row, chunk, length in zip(batch.numpy(), chunks, lengths, strict=True):
        np.concatenate([block.numpy() for block in chunk.blocks], out=row[:length])
        row[length:] = 0
    inputs = batch, torch.tensor(lengths, device="cpu")
    compute = computation.compute
    if computation.block_length:
        compute = partial(compute, starts=[chunk.end - len(chunk) for chunk in chunks])
    outputs = compute(*(tensor.to(device, non_blocking=pinned) for tensor in inputs))
    if to_cpu:
        outputs = [output.cpu() for output in outputs]
    return [
        ChunkResult(
            [output[row, chunk.keep] for output in outputs], chunk.end, chunk.last, chunk.metadata
        )
        for row, chunk in enumerate(chunks)
    ]


def compute_signal(
    computation: Computation, blocks: Iterable[Tensor], device: torch.device
) -> Iterator[ChunkResult]:
    """Compute one signal chunk by chunk, from its blocks on the CPU."""
    for chunk in split_into_chunks(blocks, computation.chunk_spec):
        yield from compute_chunks(computation, [chunk], device)
