"""The third stage: train the encoders with the labels, and keep them only if validation gains."""

import copy
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from psd_torch.heads.held_out_loss import Score, compute_losses, predict_held_out
from psd_torch.model.extractor import Extractor
from psd_torch.runtime.integer_math import ceil_div
from psd_torch.runtime.precision import sum_by_group
from psd_torch.settings.commands import RunSettings
from psd_torch.tasks.base import Example
from psd_torch.training.base_module import StageModule
from psd_torch.training.corpus import Corpus
from psd_torch.training.run_setup import StageRun
from psd_torch.training.stage_runner import StageRunner
from psd_torch.training.tuning_data import TuningBatches, TuningSet

log = logging.getLogger(__name__)

MIN_VALIDATION_EXAMPLES, MIN_VALIDATION_GROUPS = 20, 3
VALIDATION_COUNT = 4  # in a full run
MAX_VALIDATIONS_WITHOUT_GAIN = 2
MIN_GAIN = 2.0  # of the validation loss, in standard errors
WARM_UP_FRACTION = 0.15


class FineTuningModule(StageModule):
    """Minimize the loss of `predict_held_out` over the encoders' parameters.

    Args:
        validate: scores the extractor on groups that no batch contains.
        frozen_score: its result before training.

    Attributes:
        best_score, best_parameters: of the validation with the lowest loss.
    """

    best_parameters: Tensor

    def __init__(
        self,
        extractor: Extractor,
        learning_rate: float,
        validate: Callable[[Extractor], Score],
        frozen_score: Score,
    ) -> None:
        super().__init__("fine_tune", learning_rate, None)
        self.extractor, self.validate = extractor, validate
        self.best_score, self.validations_without_gain = frozen_score, 0
        self.register_buffer("best_parameters", parameters_to_vector(self.trained.parameters()))

    @property
    def trained(self) -> nn.Module:
        return nn.ModuleList(self.extractor.encoders)

    def on_train_start(self) -> None:
        self.extractor.frontends.eval()
        self.log("val_loss", self.best_score.losses.mean(), logger=False)
        if not self.global_step:
            self._log_score(self.best_score)

    def unpack_batch(self, batch: Any) -> list[Tensor]:
        names = "signals", "lengths", "labels", "groups"
        return [torch.as_tensor(batch[name], device=self.device) for name in names]

    def compute_loss(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        waveforms, lengths, labels, groups = inputs
        features, rank_count = self.extractor(waveforms, lengths).mean(), self.trainer.world_size
        if rank_count > 1:
            # Each rank backpropagates into its own rows, and DDP divides their sum by the count.
            parts = list(self.all_gather(features.detach()))
            parts[self.global_rank] = features.detach().lerp(features, rank_count)
            features = torch.cat(parts)
        with self.extractor.use_full_precision():
            predictions = predict_held_out(features, labels, groups)
            return compute_losses(predictions, labels).mean(), predictions.detach()

    def on_train_batch_end(self, *_: object) -> None:
        step_count = self.trainer.max_steps
        if (
            self.global_step % ceil_div(step_count, VALIDATION_COUNT)
            and self.global_step < step_count
        ):
            return
        score = self.trainer.strategy.broadcast(self.validate(self.extractor.eval()))
        self.trained.train()
        self._log_score(score)
        self.log("val_loss", score.losses.mean(), logger=False, batch_size=1)
        self.validations_without_gain += 1
        if score.losses.mean() < self.best_score.losses.mean():
            self.best_score, self.validations_without_gain = score, 0
            self.best_parameters.copy_(parameters_to_vector(self.trained.parameters()).detach())
        self.trainer.should_stop |= self.validations_without_gain >= MAX_VALIDATIONS_WITHOUT_GAIN

    def _log_score(self, score: Score) -> None:
        metrics = {"loss": float(score.losses.mean()), "metric": score.metric}
        for logger in self.loggers:
            values = {f"{self.name}_held_out/{name}": value for name, value in metrics.items()}
            logger.log_metrics(values, self.global_step)

    def create_scheduler(self, optimizer: torch.optim.Optimizer, step_count: int) -> Any:
        """Warm up first, since Adam's first steps would undo what the encoders have learned."""
        peak = math.ceil(WARM_UP_FRACTION * step_count)
        return torch.optim.lr_scheduler.LambdaLR(
            optimizer,
            lambda step: min((step + 1) / peak, (step_count - step) / (step_count - peak + 1)),
        )

    @torch.no_grad()
    def restore_best(self) -> None:
        parameters = list(self.trained.parameters())
        values = self.best_parameters.split([parameter.numel() for parameter in parameters])
        for parameter, value in zip(parameters, values, strict=True):
            parameter.copy_(value.view_as(parameter))

    def get_extra_state(self) -> tuple[Any, ...]:
        return self.validations_without_gain, *self.best_score

    def set_extra_state(self, state: tuple[Any, ...]) -> None:
        self.validations_without_gain, self.best_score = state[0], Score(state[1].cpu(), state[2])


def fine_tune(
    settings: RunSettings,
    corpus: Corpus,
    extractor: Extractor,
    examples: Sequence[Example],
    run: StageRun,
) -> tuple[Extractor, dict[str, float]]:
    """Return a copy of `extractor` with tuned encoders, or `extractor` itself if that is no worse.

    Returns:
        That extractor, and the validation metrics of both.
    """
    hashes = [corpus.compute_clip_hash(example.clip) for example in examples]
    is_tuned = corpus.mask_tuned_clips(extractor)[[example.clip for example in examples]]
    data = TuningSet.from_examples(corpus, examples, is_tuned, settings.seed)
    groups = torch.from_numpy(data.groups[data.scored]).unique(return_inverse=True)[1]
    if len(groups) < MIN_VALIDATION_EXAMPLES or groups.max() + 1 < MIN_VALIDATION_GROUPS:
        log.warning(
            "Not fine-tuning: its validation needs %d clips of %d groups in a fifth of the data.",
            *(MIN_VALIDATION_EXAMPLES, MIN_VALIDATION_GROUPS),
        )
        return extractor, {"fine_tuned": 0.0}

    schedule = settings.trainer.override_schedule(settings.training.fine_tune)
    frozen, tuned = data.validate(extractor), copy.deepcopy(extractor)
    module = FineTuningModule(tuned, schedule.learning_rate, data.validate, frozen)
    runner = StageRunner(settings.trainer, settings.seed, extractor.device, run)
    runner.fit("fine_tune", module, schedule, TuningBatches(data, settings, extractor))
    module.restore_best()
    best = module.best_score
    is_better = best.metric >= frozen.metric and _is_significant(
        frozen.losses - best.losses, groups
    )
    log.info(
        "On %d clips that it did not train on, fine-tuning takes the validation metric from %.3f "
        "to %.3f, and the loss from %.3f to %.3f. Keeping the %s encoders.",
        *(len(groups), frozen.metric, best.metric, frozen.losses.mean(), best.losses.mean()),
        "tuned" if is_better else "frozen",
    )
    tuned.tuned_clips |= {hashes[row] for row in data.training}
    metrics = {"fine_tuned": float(is_better), "frozen_metric": frozen.metric}
    metrics["tuned_metric"] = best.metric
    return tuned.to(extractor.device) if is_better else extractor, metrics


def _is_significant(gains: Tensor, groups: Tensor) -> bool:
    """Return whether the mean of `gains` (n,) is `MIN_GAIN` cluster-robust standard errors."""
    group_count = int(groups.max()) + 1
    deviations = sum_by_group(groups, gains - gains.mean(), group_count)
    variance = deviations.square().sum() * group_count / (group_count - 1)
    return bool(gains.sum() > MIN_GAIN * variance.sqrt())
