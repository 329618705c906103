import argparse
import platform
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks import (
    commands,
    dictionary,
    extraction,
    general,
    gpu,
    kernels,
    lasso,
    live,
    released,
    shift_invariant,
    svm,
)
from benchmarks.measure import CORE_COUNT, HEADER
from benchmarks.workbench import Workbench

STAGES = {
    "lasso": lasso.benchmark_lasso,
    "dictionary": dictionary.benchmark_dictionary,
    "extraction": extraction.benchmark_extraction,
    "embed": general.measure_in_memory,
    "branches": general.measure_five_branches,
    "list": general.measure_list,
    "live": live.benchmark_live,
    "kernels": kernels.benchmark_kernels,
    "disk": general.measure_from_disk,
    "svm": svm.benchmark_svm,
    "sisc": shift_invariant.benchmark_shift_invariant,
    "released": released.benchmark_release,
    "commands": released.benchmark_default_commands,
    "bundled": released.benchmark_bundled,
    "export": released.benchmark_export,
    "lengths": commands.benchmark_lengths,
    "waits": commands.benchmark_latency,
    "scale": commands.benchmark_scaling,
    "gpu": gpu.benchmark_gpu,
}
DEFAULT_GPU_STAGES = ("gpu", "extraction", "svm")
CHECKOUT_STAGES = ("released", "commands", "bundled", "export")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description="Time each stage against other libraries."
    )
    parser.add_argument("stages", nargs="*", help=f"any of {', '.join(STAGES)}")
    parser.add_argument("--audio", type=Path, help="class directories; the default is synthetic")
    parser.add_argument("--clips", type=int, help="the maximum clip count, sampled evenly")
    parser.add_argument("--sounds", type=Path, help="a manifest of short clips, such as ESC-50's")
    parser.add_argument("--weights", type=Path, help="the directory of mn04 and YAMNet weights")
    parser.add_argument("--released", type=Path, help="another checkout, to compare with")
    parser.add_argument(
        "--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--quick", action="store_true", help="run tiny cases as a smoke test")
    options = parser.parse_args(arguments)
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"unknown stage {', '.join(unknown)}; expected any of {', '.join(STAGES)}")
    if set(options.stages) & set(CHECKOUT_STAGES) and options.released is None:
        parser.error(f"{', '.join(CHECKOUT_STAGES)} need --released")
    on_gpu = options.device.type == "cuda"
    excluded = ("gpu",) if options.released else ("gpu", *CHECKOUT_STAGES)
    default_stages = (
        DEFAULT_GPU_STAGES if on_gpu else [name for name in STAGES if name not in excluded]
    )

    machine = torch.cuda.get_device_name(options.device) if on_gpu else platform.machine()
    print(
        f"{machine}, {CORE_COUNT} cores, torch {torch.__version__}, {options.audio or 'synthetic'}."
    )
    print(f"\n{HEADER}")
    with tempfile.TemporaryDirectory() as scratch:
        optional_arguments = options.clips, options.sounds, options.released, options.weights
        bench = Workbench(
            options.audio, Path(scratch), options.device, options.quick, *optional_arguments
        )
        for name in options.stages or default_stages:
            for row in STAGES[name](bench):
                print(row, flush=True)


if __name__ == "__main__":
    main()
