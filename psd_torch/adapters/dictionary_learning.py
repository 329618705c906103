"""Dictionary learning on any vectors, as a scikit-learn estimator."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
import torch
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
    _fit_context,
)
from sklearn.utils import check_array, check_random_state
from sklearn.utils._param_validation import Interval
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from psd_torch.adapters.isolation import isolate_training
from psd_torch.runtime.checks import require
from psd_torch.runtime.devices import choose_device, keep_current_device
from psd_torch.runtime.precision import use_full_precision
from psd_torch.runtime.seeding import seed_torch
from psd_torch.settings.training import Schedule, TrainerSettings
from psd_torch.sparse.dictionary import MAX_ATOMS, Dictionary
from psd_torch.sparse.encode import ExactSolver
from psd_torch.sparse.pursuit import run_matching_pursuit

TRAINING_TOLERANCE = 0.1  # of the duality gap; the atoms change more than this in a step
POOL_VALUES = 2**24  # of X, on the device at a time
BLOCK_VALUES = 2**23  # of the codes and selected atoms that `transform` holds at a time
CALIBRATION_ROWS = 256
MAX_L0_FRACTION = 0.9  # of the most non-zeros that a lasso solution can have


@dataclass
class _RowSampler:
    """Draw rows of `vectors`, divided by `scale`. Only those rows are read."""

    vectors: np.ndarray
    device: torch.device
    scale: float = 1.0
    held_out_count = CALIBRATION_ROWS

    def read_rows(self, count: int, *seed: int) -> np.ndarray:
        """Return `count` random rows, which are distinct as far as there are enough."""
        rng, row_count = np.random.default_rng(seed), len(self.vectors)
        indices = np.sort(rng.choice(row_count, min(count, row_count), replace=False))
        rows = _check_finite(self.vectors[indices])  # in file order
        return rows[np.resize(rng.permutation(len(rows)), count)]

    def draw(self, count: int, *seed: int) -> Tensor:
        rows = self.read_rows(count, *seed) / self.scale
        return torch.from_numpy(rows).to(self.device, torch.float32)[None]

    def hold_out(self, seed: int) -> tuple[Self, Self]:
        return self, self


def _check_finite(rows: np.ndarray) -> np.ndarray:
    return check_array(rows, dtype=[np.float32, np.float64], input_name="X")


class DictionaryLearning(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Learn unit-norm atoms B that minimize ½‖x − Bz‖² + α‖z‖₁, with `DictionaryModule`.

    X may be a memory-mapped array of any size: `fit` reads only the rows that it draws. X is not
    centred, so subtract its mean if that is large.

    Args:
        n_components: the number of atoms. The default is the number of features.
        alpha: the weight of the L1 penalty, as in scikit-learn. The default is 1.
        n_nonzero_coefs: in place of `alpha`, the most non-zeros in a code. α is then chosen in
            training, and `transform` uses orthogonal matching pursuit.
        positive_code: whether codes must be non-negative.
        max_steps: the number of updates.
        batch_size: the rows in one update.
        learning_rate: of Adam. The default is that of `DictionaryModule`.
        sparse_output: whether `transform` returns a SciPy CSR array.
        device: `cpu`, `cuda`, `cuda:N`, or `auto` for a GPU if there is one.
        random_state: seeds the initial atoms and the batches.

    Attributes:
        components_: the atoms, (n_components, n_features).
        alpha_: the α at the end of training.

    Example:
        >>> vectors = np.random.randn(200, 8)
        >>> learner = DictionaryLearning(16, n_nonzero_coefs=3, max_steps=5).fit(vectors)
        >>> learner.inverse_transform(learner.transform(vectors)).shape
        (200, 8)
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "n_components": [Interval(Integral, 1, MAX_ATOMS, closed="both"), None],
        "alpha": [Interval(Real, 0, None, closed="neither"), None],
        "n_nonzero_coefs": [Interval(Integral, 1, None, closed="left"), None],
        "positive_code": ["boolean"],
        "max_steps": [Interval(Integral, 0, None, closed="left")],
        "batch_size": [Interval(Integral, 1, None, closed="left")],
        "learning_rate": [Interval(Real, 0, None, closed="neither"), None],
        "sparse_output": ["boolean"],
        "device": [str, torch.device],
        "random_state": ["random_state"],
    }

    def __init__(
        self,
        n_components: int | None = None,
        *,
        alpha: float | None = None,
        n_nonzero_coefs: int | None = None,
        positive_code: bool = False,
        max_steps: int = 200,
        batch_size: int = 1024,
        learning_rate: float | None = None,
        sparse_output: bool = False,
        device: str | torch.device = "auto",
        random_state: Any = None,
    ) -> None:
        self.n_components, self.alpha, self.n_nonzero_coefs = n_components, alpha, n_nonzero_coefs
        self.positive_code, self.max_steps, self.batch_size = positive_code, max_steps, batch_size
        self.learning_rate, self.sparse_output = learning_rate, sparse_output
        self.device, self.random_state = device, random_state

    @_fit_context(prefer_skip_nested_validation=True)
    def fit(self, X: Any, y: object = None) -> Self:
        """Learn the atoms from `X` (n_samples, n_features). `y` is ignored."""
        require(
            self.alpha is None or self.n_nonzero_coefs is None,
            "set alpha or n_nonzero_coefs, but not both",
        )
        X = validate_data(self, X, ensure_all_finite=not isinstance(X, np.memmap))
        seed = int(check_random_state(self.random_state).randint(2**31))
        with isolate_training():
            self._train(_RowSampler(X, choose_device(str(self.device))), seed)
        self._n_features_out = len(self.components_)
        return self

    def _train(self, sampler: _RowSampler, seed: int) -> None:
        from psd_torch.training.modules import DictionaryModule  # Lightning imports slowly
        from psd_torch.training.run_setup import StageRun
        from psd_torch.training.stage_runner import Stage, StageRunner

        row_count, dim = sampler.vectors.shape
        atom_count, batch_size = int(self.n_components or dim), min(int(self.batch_size), row_count)
        sample = sampler.read_rows(CALIBRATION_ROWS, seed)
        sampler.scale = float(np.sqrt(np.square(sample, dtype=np.float64).mean())) or 1.0
        with seed_torch(seed):
            dictionary = Dictionary(dim, atom_count).to(sampler.device)
        is_initialized = torch.ones(1, atom_count, dtype=torch.bool, device=sampler.device)
        dictionary.revive(is_initialized, sampler.draw(min(atom_count, row_count), seed, 0))
        max_l0 = MAX_L0_FRACTION * min(dim, atom_count)
        target_l0 = self.n_nonzero_coefs and min(self.n_nonzero_coefs, max_l0)
        sparsity = 1.0 if self.n_nonzero_coefs else (self.alpha or 1.0) / sampler.scale
        solver = ExactSolver(sparsity, TRAINING_TOLERANCE, self.positive_code)
        module = DictionaryModule(dictionary, solver, self.learning_rate, target_l0=target_l0)
        pool = min(POOL_VALUES // dim, row_count)
        schedule = Schedule(int(self.max_steps), batch_size, module.learning_rate, max(pool, 1), 1)
        trainer = TrainerSettings(logger=False, enable_progress_bar=False)
        runner = StageRunner(trainer, seed, sampler.device, StageRun())
        runner.run(Stage("dictionary", module, schedule, sampler, seed_offset=1))
        self.components_ = dictionary.atoms[0].detach().cpu().numpy()
        self.alpha_ = solver.sparsity * sampler.scale

    def transform(self, X: Any) -> Any:
        """Return the codes (n_samples, n_components) of `X` (n_samples, n_features)."""
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, ensure_all_finite=False)
        dtype = np.float64 if X.dtype == np.float64 else np.float32
        row_size = len(self.components_) + (self.n_nonzero_coefs or 0) * X.shape[1]
        block_size = max(BLOCK_VALUES // row_size, 1)
        starts = range(0, len(X), block_size)
        with keep_current_device():
            atoms = torch.tensor(self.components_, device=choose_device(str(self.device)))
            blocks = (self._encode(X[start : start + block_size], atoms) for start in starts)
            if self.sparse_output:
                parts = [scipy.sparse.csr_array(block, dtype=dtype) for block in blocks]
                return scipy.sparse.vstack(parts, "csr")
            codes = np.empty((len(X), len(atoms)), dtype)
            for start, block in zip(starts, blocks, strict=True):
                codes[start : start + block_size] = block
        return codes

    def _encode(self, rows: np.ndarray, atoms: Tensor) -> np.ndarray:
        rows = _check_finite(rows)
        if self.n_nonzero_coefs:
            scale: Any = np.abs(rows).max(1, keepdims=True).clip(np.finfo(rows.dtype).tiny)
            signals = torch.from_numpy(rows / scale).to(atoms)
            with use_full_precision(atoms.device):
                codes = run_matching_pursuit(
                    signals, atoms, int(self.n_nonzero_coefs), self.positive_code
                )
        else:
            scale, solver = self.alpha_, ExactSolver(1.0, 1e-3, self.positive_code)
            codes = solver(torch.from_numpy(rows / scale).to(atoms), atoms)
        return codes.cpu().numpy().astype(rows.dtype, copy=False) * scale

    def inverse_transform(self, X: Any) -> np.ndarray:
        """Reconstruct the vectors (n_samples, n_features) from the codes `X`."""
        check_is_fitted(self)
        codes = check_array(X, accept_sparse="csr")
        require(
            codes.shape[1] == len(self.components_),
            f"X must have {len(self.components_)} columns, one for each atom, not {codes.shape[1]}",
        )
        return codes @ self.components_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
