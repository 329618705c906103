"""The results of a sweep: each run's objective, and the summary table."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from psd_torch.cli.console import is_rank_zero_process
from psd_torch.datasets.tables import align_columns, open_csv_writer
from psd_torch.runtime.atomic import write_atomically
from psd_torch.runtime.checks import check_choice
from psd_torch.runtime.paths import make_absolute

RESULT_FILE_NAMES = ("report.json", "summary.json")
OVERRIDES_NAME = ".overrides.json"  # how a run in another process reports to `SweepSummary`
SIGNIFICANCE_LEVEL = 0.05
MAIN_METRICS = ("event_f1", "r2", "roc_auc", "accuracy")  # a run's is the first that it has


def read_objective(directory: Path, name: str | None) -> float | None:
    """Return the metric `name` of the run in `directory`, or else any main metric."""
    metrics: dict[str, float] = {}
    for file in filter(Path.exists, (directory / name for name in RESULT_FILE_NAMES)):
        results = json.loads(file.read_text())
        metrics |= {key: value for key, value in results.items() if type(value) is float}
    if name is not None and metrics:
        check_choice(metrics, objective=name)
        return metrics[name]
    names = *MAIN_METRICS, *(f"validation_{name}" for name in MAIN_METRICS), "reconstruction_error"
    return next((metrics[name] for name in names if name in metrics), None)


def record_overrides(directory: Path, overrides: Mapping[str, str]) -> None:
    if is_rank_zero_process():
        write_atomically(directory / OVERRIDES_NAME, json.dumps(overrides))


class SweepSummary(Callback):
    """Print the table of the runs that called `record_overrides`, under any launcher."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        self._pop_runs(config)  # of an interrupted sweep

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        if runs := self._pop_runs(config):
            print(f"\n{summarize_sweep(runs)}")

    def _pop_runs(self, config: DictConfig) -> dict[Path, dict[str, str]]:
        files = make_absolute(config.output_dir).glob(f"[0-9]*/{OVERRIDES_NAME}")
        runs = {}
        for file in files if is_rank_zero_process() else ():
            runs[file.parent] = json.loads(file.read_text())
            file.unlink()
        return dict(sorted(runs.items(), key=lambda run: (len(run[0].name), run[0].name)))


def summarize_sweep(runs: Mapping[Path, Mapping[str, str]]) -> str:
    """Write `sweep.csv` and return the same table as text.

    Each evaluation gets a paired test against the first one, if both have the same test clips.

    Args:
        runs: maps each run's output directory to its overrides.
    """
    names = dict.fromkeys(name for overrides in runs.values() for name in overrides)
    swept_names = [name for name in names if len({run.get(name) for run in runs.values()}) > 1]
    rows = []
    baseline: tuple[str, dict[str, Any]] | None = None
    for directory, overrides in runs.items():
        row = {"run": directory.name} | {name: overrides.get(name, "") for name in swept_names}
        for file in filter(Path.exists, (directory / name for name in RESULT_FILE_NAMES)):
            results = json.loads(file.read_text())
            row |= {key: f"{value:.4g}" for key, value in results.items() if type(value) is float}
            if "predictions" in results:
                row |= _compare_reports(*baseline, results) if baseline else {}
                baseline = baseline or (directory.name, results)
        rows.append(row)
    header = list(dict.fromkeys(name for row in rows for name in row))
    table = [[row.get(name, "") for name in header] for row in rows]
    with open_csv_writer(next(iter(runs)).parent / "sweep.csv", header) as append:
        append(table)
    return "\n".join(align_columns([header, *table]))


def _compare_reports(
    baseline_name: str, baseline: dict[str, Any], report: dict[str, Any]
) -> dict[str, str]:
    from psd_torch.evaluation.paired import compute_paired_p_value  # keeps NumPy out of --help

    column, p_value = f"differs_from_{baseline_name}", compute_paired_p_value(baseline, report)
    if p_value is None:
        return {column: "other clips"}
    return {
        "p_value": f"{p_value:.2g}",
        column: "yes" if p_value < SIGNIFICANCE_LEVEL else "within chance",
    }
