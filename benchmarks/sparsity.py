"""Measure accuracy against the non-zeros in a code, on a manifest's train and valid rows.

python -m benchmarks.sparsity gtzan697.csv [OVERRIDE ...]
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.runs import read_table, run_evaluation, run_job, write_table

FOLD_COUNT = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("manifest", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--sparsities", type=float, nargs="+", default=[0.3, 0.6, 1, 1.5, 2])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    arguments = parser.parse_args()
    rows = [row for row in read_table(arguments.manifest) if row["split"] in ("train", "valid")]
    for sparsity in arguments.sparsities:
        with tempfile.TemporaryDirectory() as directory:
            manifest = write_table(Path(directory, "rows.csv"), rows, ["path", "label", "group"])
            settings = f"data.root={manifest}", f"coder.sparsity={sparsity}", *arguments.overrides
            run_job("train", Path(directory, "run"), *settings, "training.frames.steps=0")
            summary = json.loads(Path(directory, "run", "summary.json").read_text())
            accuracies = [
                run_evaluation(
                    Path(directory, str(seed)),
                    *settings,
                    f"protocol.folds={FOLD_COUNT}",
                    f"seed={seed}",
                )["accuracy"]
                for seed in arguments.seeds
            ]
        print(
            f"λ = {sparsity}: {summary['non_zeros']:.1f} non-zeros, {np.mean(accuracies):.1%}",
            f"({', '.join(f'{accuracy:.1%}' for accuracy in accuracies)})",
            flush=True,
        )


if __name__ == "__main__":
    main()
