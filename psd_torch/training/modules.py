"""The two stages of Predictive Sparse Decomposition, as LightningModules."""

import copy
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from psd_torch.runtime.checks import InputError, check_positive
from psd_torch.sparse.dictionary import Dictionary
from psd_torch.sparse.encoder import ShrinkageEncoder
from psd_torch.sparse.lasso import LassoSolver
from psd_torch.training.base_module import Batch, OptimizerFactory, StageModule, get_signals

DEAD_ATOM_STEPS = 20  # an atom that is unused for this many steps is reinitialized
ATOM_STEP_NORM = 0.6  # the default learning rate times √dim: the norm of Adam's largest step
# Non-zeros are counted on this many signals, which are solved to this tolerance.
TRAINING_SAMPLE_SIZE, VALIDATION_SAMPLE_SIZE, COUNT_TOLERANCE = 32, 256, 0.003
SPARSITY_STEPS = 10  # between two updates of λ
MAX_SPARSITY_TRIALS, L0_TOLERANCE = 20, 0.02
MIN_RELATIVE_SPARSITY = 1e-3  # λ / ‖x‖; signals of low rank reach no larger count below it


class CodingModule(StageModule):
    """The part that both stages share: a dictionary, its solver, and the metrics of codes."""

    def __init__(
        self,
        dictionary: Dictionary,
        solver: LassoSolver,
        learning_rate: float,
        optimizer: OptimizerFactory | None,
        target_l0: float | None,
        name: str,
    ) -> None:
        super().__init__(name, learning_rate, optimizer)
        check_positive(learning_rate=learning_rate, target_l0=target_l0 or 1)
        self.dictionary, self.solver, self.target_l0 = dictionary, solver, target_l0

    def unpack_batch(self, batch: Batch) -> list[Tensor]:
        """Return [signals], as (batch, dim), or with the band axis first."""
        signals, atoms = get_signals(batch), self.dictionary.atoms
        bands = len(atoms)
        if signals.ndim < 2 or (bands > 1 and (signals.ndim < 3 or signals.shape[1] != bands)):
            expected = f"(batch, {bands}, dim)" if bands > 1 else "(batch, dim)"
            raise InputError(f"a batch must have shape {expected}, not {tuple(signals.shape)}")
        if signals.ndim > 2:
            signals = signals.transpose(0, 1)
        return [signals.to(atoms.dtype)]

    @torch.no_grad()
    def solve(self, signals: Tensor) -> Tensor:
        """Return the solver's codes for `signals` from `unpack_batch`."""
        return self.solver(signals, self.dictionary)

    def compute_metrics(self, inputs: Sequence[Tensor], output: Tensor) -> dict[str, Tensor]:
        signals, nonzero_mask = inputs[0], self.group_by_band(output) != 0
        error = (signals - self.dictionary(output)).square().sum()
        return {
            "reconstruction_error": error / signals.square().sum().clamp_min(1e-12),
            "non_zeros": nonzero_mask.sum(-1).float().mean(),
            "dead_atoms": (~nonzero_mask.any(1)).sum().float(),
        }

    def group_by_band(self, values: Tensor) -> Tensor:
        """Reshape signals or codes to (bands, n, size)."""
        return values.reshape(len(self.dictionary.atoms), -1, values.shape[-1])


class DictionaryModule(CodingModule):
    """Learn a dictionary: minimize ½‖x − Bz*‖² + λ‖z*‖₁ over B, with z* from `solver`.

    A batch is (batch, dim), or (batch, bands, dim), or a tuple that starts with such a tensor. An
    atom that no code has used for 20 steps is reset to a signal.

    Args:
        dictionary: is trained in place.
        solver: gives z* and λ. A few iterations suffice, since the atoms keep changing.
        learning_rate: of Adam. The default is 0.6 / √dim.
        optimizer: builds another optimizer, such as `functools.partial(torch.optim.SGD, lr=1)`.
        target_l0: if set, `solver.sparsity` is adjusted to give this mean count of non-zeros.
        name: the prefix of the logged names.

    Example:
        >>> from lightning import Trainer
        >>> module = DictionaryModule(psd_torch.Dictionary(dim=8, atoms=16), psd_torch.FISTA(0.3))
        >>> trainer = Trainer(max_steps=3, barebones=True)
        >>> trainer.fit(module, torch.utils.data.DataLoader(torch.randn(96, 8), batch_size=32))
        >>> module(torch.randn(10, 8)).shape
        torch.Size([10, 16])
    """

    momentum = 0.5  # the codes change with the atoms, so gradients quickly become stale
    used: Tensor  # (bands, atoms): whether an atom has had a gradient since the last reset

    def __init__(
        self,
        dictionary: Dictionary,
        solver: LassoSolver,
        learning_rate: float | None = None,
        optimizer: OptimizerFactory | None = None,
        target_l0: float | None = None,
        name: str = "dictionary",
    ) -> None:
        atoms = dictionary.atoms
        if learning_rate is None:
            learning_rate = ATOM_STEP_NORM / atoms.shape[2] ** 0.5
        super().__init__(dictionary, solver, learning_rate, optimizer, target_l0, name)
        self.register_buffer("used", atoms.new_zeros(atoms.shape[:2], dtype=torch.bool))

    @property
    def trained(self) -> nn.Module:
        return self.dictionary

    def forward(self, signals: Tensor) -> Tensor:
        """Return the codes (bands, ..., atoms) of `signals` (bands, ..., dim)."""
        return self.solver(signals, self.dictionary)

    def compute_loss(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        (signals,), codes = inputs, self.solve(inputs[0])
        squared_error = (signals - self.dictionary(codes)).square().sum()
        objective = 0.5 * squared_error + self.solver.sparsity * codes.abs().sum()
        return objective / signals.shape[:-1].numel(), codes

    def compute_metrics(self, inputs: Sequence[Tensor], output: Tensor) -> dict[str, Tensor]:
        max_count = TRAINING_SAMPLE_SIZE if self.training else VALIDATION_SAMPLE_SIZE
        metrics = {"non_zeros": self.count_non_zeros(inputs[0], max_count)}
        if self.target_l0:
            metrics["sparsity"] = output.new_tensor(self.solver.sparsity)
        return super().compute_metrics(inputs, output) | metrics

    def count_non_zeros(self, signals: Tensor, max_count: int) -> Tensor:
        """Return the mean count of non-zeros in the converged codes of the first signals."""
        solver = copy.copy(self.solver)
        solver.max_iterations = max(solver.max_iterations, 1000)
        solver.tolerance = min(solver.tolerance or 1, COUNT_TOLERANCE)
        batch_axis = int(signals.ndim > 2)
        batch_size = max(max_count // signals.shape[batch_axis + 1 : -1].numel(), 1)
        with torch.no_grad():
            codes = solver(signals.split(batch_size, batch_axis)[0], self.dictionary)
        return (codes != 0).sum(-1).float().mean()

    def _adjust_sparsity(
        self,
        batch: Batch,
        max_count: int = VALIDATION_SAMPLE_SIZE,
        max_trials: int = MAX_SPARSITY_TRIALS,
    ) -> None:
        """Move log λ towards `target_l0`, and halve the step whenever it overshoots."""
        (signals,), gain, previous_error = self.unpack_batch(batch), 0.5, 0.0
        for _ in range(max_trials if self.target_l0 else 0):
            statistics = torch.stack(
                [self.count_non_zeros(signals, max_count), signals.norm(dim=-1).mean()]
            )
            if self._trainer:
                statistics = self.trainer.strategy.reduce(statistics, reduce_op="mean")
            count, norm = statistics.tolist()
            error = math.log(max(count / (self.target_l0 or 1), 0.1))
            if abs(error) < L0_TOLERANCE or not norm:
                return
            gain *= 0.5 if error * previous_error < 0 else 1.3 if previous_error else 1
            sparsity = min(self.solver.sparsity * math.exp(gain * error), norm)
            self.solver.sparsity = max(sparsity, MIN_RELATIVE_SPARSITY * norm)
            previous_error = error

    def initialize_parameters(self, batch: Batch) -> None:
        self._adjust_sparsity(batch)

    def on_before_optimizer_step(self, *_: object) -> None:
        # An unused atom has no gradient. DDP has summed the gradients, so all ranks agree.
        atoms = self.dictionary.atoms
        if atoms.grad is not None:
            self.used |= atoms.grad.any(-1)
            # Project onto the tangent space, because rescaling discards the radial component.
            atoms.grad -= (atoms.grad * atoms.data).sum(-1, keepdim=True) * atoms.data

    def on_train_batch_end(self, outputs: object, batch: Batch, batch_idx: int) -> None:
        self.revive_atoms(batch)
        if self.global_step == self.trainer.max_steps:
            self._adjust_sparsity(batch)
        elif self.global_step % SPARSITY_STEPS == 0:
            self._adjust_sparsity(batch, 2 * TRAINING_SAMPLE_SIZE, 1)

    def revive_atoms(self, batch: Batch) -> None:
        """Reset the atoms that are no longer used to signals of `batch`."""
        if self.global_step % DEAD_ATOM_STEPS == 0:
            self.dictionary.revive(~self.used, self.group_by_band(*self.unpack_batch(batch)))
            self.broadcast_parameters()
            self.used.zero_()

    def get_extra_state(self) -> float:
        """Return λ for checkpoints, since `target_l0` changes it."""
        return self.solver.sparsity

    def set_extra_state(self, state: float) -> None:
        self.solver.sparsity = state if self.target_l0 else self.solver.sparsity


class EncoderModule(CodingModule):
    """Train an encoder f to predict codes: minimize ½‖z* − f(x)‖², with z* from `solver`.

    A batch is as for `DictionaryModule`. If it is a mapping, its "codes" (batch, ..., atoms) are
    used as z*, which saves solving for them again in each epoch.

    Args:
        encoder: any module from (..., dim) to (..., atoms), with the band axis first if the batch
            has one. It is trained in place.
        dictionary: is left unchanged.
        solver: gives z*.
        learning_rate: of Adam.
        optimizer: builds another optimizer, such as `functools.partial(torch.optim.SGD, lr=0.1)`.
        target_l0: if set, a `ShrinkageEncoder`'s thresholds are scaled after each step to give
            this mean count of non-zeros.
        initialize: whether training begins by calling the encoder's `start_from(atoms, signals,
            codes)`, if it has one. Turn it off for an encoder that is already trained.
        name: the prefix of the logged names.

    Example:
        >>> from lightning import Trainer
        >>> encoder, dictionary = psd_torch.ShrinkageEncoder(8, 16), psd_torch.Dictionary(8, 16)
        >>> module = EncoderModule(encoder, dictionary, psd_torch.FISTA(0.3))
        >>> trainer = Trainer(max_steps=3, barebones=True)
        >>> trainer.fit(module, torch.utils.data.DataLoader(torch.randn(96, 8), batch_size=32))
        >>> module(torch.randn(10, 8)).shape
        torch.Size([10, 16])
    """

    def __init__(
        self,
        encoder: nn.Module,
        dictionary: Dictionary,
        solver: LassoSolver,
        learning_rate: float = 0.01,
        optimizer: OptimizerFactory | None = None,
        target_l0: float | None = None,
        initialize: bool = True,
        name: str = "encoder",
    ) -> None:
        super().__init__(dictionary, solver, learning_rate, optimizer, target_l0, name)
        self.encoder, self.needs_initialization = encoder, initialize

    @property
    def trained(self) -> nn.Module:
        return self.encoder

    def forward(self, signals: Tensor) -> Tensor:
        """Return the predicted codes (bands, ..., atoms) of `signals` (bands, ..., dim)."""
        return self.encoder(signals)

    def setup(self, stage: str) -> None:
        # DDP requires a gradient for every parameter that is not frozen.
        self._was_trainable = self.dictionary.atoms.requires_grad
        self.dictionary.requires_grad_(self._was_trainable and self.trainer.world_size == 1)

    def teardown(self, stage: str) -> None:
        self.dictionary.requires_grad_(self._was_trainable)

    def unpack_batch(self, batch: Batch) -> list[Tensor]:
        """Return [signals, z*]."""
        (signals,) = super().unpack_batch(batch)
        if not (isinstance(batch, Mapping) and "codes" in batch):
            return [signals, self.solve(signals)]
        return [signals, *super().unpack_batch(batch["codes"])]

    def initialize_parameters(self, batch: Batch) -> None:
        if start_from := getattr(self.encoder, "start_from", None):
            inputs = (
                value[None] if value.ndim == 2 else value for value in self.unpack_batch(batch)
            )
            start_from(self.dictionary.atoms.detach(), *inputs)

    def compute_loss(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        signals, targets = inputs
        codes = self.encoder(signals)
        return 0.5 * (codes - targets).square().sum(-1).mean(), codes.detach()

    @torch.no_grad()
    def on_train_batch_end(self, outputs: object, batch: Batch, batch_idx: int) -> None:
        if self.target_l0 and isinstance(self.encoder, ShrinkageEncoder):
            codes = self.encoder(*CodingModule.unpack_batch(self, batch))
            count = (codes != 0).sum(-1).float().mean()
            ratio = self.trainer.strategy.reduce(count, reduce_op="mean") / self.target_l0
            self.encoder.scale_threshold(ratio.clamp_min(0.1) ** 0.25)
