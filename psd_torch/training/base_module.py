"""The base class of the Lightning modules: logging, the optimizer and CUDA graphs."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn

from psd_torch.training.graphs import can_capture, capture_graph

type OptimizerFactory = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
# Signals (batch, ...); a tuple that starts with them; or a mapping with the key "signals".
type Batch = Tensor | Sequence[Tensor] | Mapping[str, Any]


class StageModule(LightningModule):
    """Minimize `compute_loss` over the parameters of `trained`, with a cosine learning rate decay.

    It logs `NAME/loss`, `NAME/learning_rate` and its metrics, and for validation the same under
    `NAME_held_out/`. Callbacks may also monitor `train_loss` and `val_loss`. If a batch is a
    mapping, its optional "weight" multiplies the loss.

    Args:
        name: the prefix of the logged names.
        learning_rate: of the default optimizer, AdamW.
        optimizer: builds another optimizer from the parameters.

    Attributes:
        uses_cuda_graph: whether to replay the loss as a CUDA graph. All batches must then have one
            shape, and `compute_loss` must not synchronise with the device.
        needs_initialization: whether the first batch is passed to `initialize_parameters`.
    """

    momentum, weight_decay = 0.9, 0.0

    def __init__(self, name: str, learning_rate: float, optimizer: OptimizerFactory | None) -> None:
        super().__init__()
        self.name, self.learning_rate, self.optimizer_factory = name, learning_rate, optimizer
        self.uses_cuda_graph, self.needs_initialization = False, True
        self._graphed_loss: Callable[..., Any] | None = None

    @property
    def trained(self) -> nn.Module:
        """The submodule whose parameters the optimizer updates."""
        raise NotImplementedError

    def unpack_batch(self, batch: Batch) -> list[Tensor]:
        """Return the arguments of `compute_loss`."""
        raise NotImplementedError

    def compute_loss(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean loss, and a detached output for `compute_metrics`."""
        raise NotImplementedError

    def compute_metrics(self, inputs: Sequence[Tensor], output: Tensor) -> dict[str, Tensor]:
        """Return the scalars to log beside the loss."""
        return {}

    def initialize_parameters(self, batch: Batch) -> None:
        """Set the initial parameters from one batch."""

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        if self.needs_initialization and self.global_step == 0:
            self.initialize_parameters(batch)
            self.broadcast_parameters()
        self.needs_initialization = False

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        inputs = self.unpack_batch(batch)
        if self.uses_cuda_graph and self._graphed_loss is None and can_capture(self.trainer):
            self._graphed_loss = capture_graph(self.trained, self.compute_loss, inputs)
        loss, output = (self._graphed_loss or self.compute_loss)(*inputs)
        # Logging costs a tenth of a small step, so skip the steps that no logger would record.
        step, interval = self.global_step + 1, self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        if step in (1, self.trainer.max_steps) or (interval and step % interval == 0):
            learning_rate = self.trainer.optimizers[0].param_groups[0].get("lr")
            metrics = {"loss": loss, **({"learning_rate": learning_rate} if learning_rate else {})}
            if self.trainer.loggers:
                with torch.no_grad():
                    metrics |= self.compute_metrics(inputs, output)
            self._log_metrics(self.name, metrics, "train_loss", batch_size=1)
        return loss * batch["weight"] if isinstance(batch, Mapping) and "weight" in batch else loss

    def validation_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Log the loss and the metrics of held-out data, and return `compute_loss`'s output."""
        inputs = self.unpack_batch(batch)
        loss, output = self.compute_loss(*inputs)
        metrics = {"loss": loss} | self.compute_metrics(inputs, output)
        batch_size = len(get_signals(batch))
        self._log_metrics(
            f"{self.name}_held_out", metrics, "val_loss", batch_size=batch_size, sync_dist=True
        )
        return output

    def _log_metrics(
        self, prefix: str, metrics: Mapping[str, Any], loss_alias: str, **options: Any
    ) -> None:
        self.log_dict({f"{prefix}/{name}": value for name, value in metrics.items()}, **options)
        self.log(loss_alias, metrics["loss"], prog_bar=True, logger=False, **options)

    @torch.no_grad()
    def broadcast_parameters(self) -> None:
        """Give every rank the parameters of rank 0, after an update from its own batch."""
        for parameter in self.trained.parameters() if self.trainer.world_size > 1 else ():
            torch.distributed.broadcast(parameter, 0)

    def release_graph(self) -> None:
        """Free the CUDA graph.

        A finished module is in a reference cycle with its trainer, so the garbage collector could
        otherwise free its graph during a later capture, which CUDA forbids.
        """
        self._graphed_loss = None

    def configure_optimizers(self) -> Any:
        parameters = [tensor for tensor in self.trained.parameters() if tensor.requires_grad]
        if self.optimizer_factory:
            optimizer = self.optimizer_factory(parameters)
        else:
            optimizer = torch.optim.AdamW(
                parameters,
                self.learning_rate,
                (self.momentum, 0.99),
                weight_decay=self.weight_decay,
                # Lightning cannot clip the gradients of a fused optimizer that unscales them.
                fused=self.trainer.precision == "32-true",
            )
        step_count = self.trainer.estimated_stepping_batches
        if not 0 < step_count < math.inf:  # no known end to decay towards
            return optimizer
        scheduler = self.create_scheduler(optimizer, int(step_count))
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def create_scheduler(self, optimizer: torch.optim.Optimizer, step_count: int) -> Any:
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)


def get_signals(batch: Batch) -> Tensor:
    """Return the signals (batch, ...) of any form of batch."""
    if isinstance(batch, Mapping):
        return batch["signals"]
    return batch if isinstance(batch, Tensor) else batch[0]
