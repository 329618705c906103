"""Time `embed` with a pretrained branch, against the same model without it, on one thread.

python -m benchmarks.pretrained_speed mn04_waveform.onnx openai/whisper-tiny
"""

import argparse
from collections.abc import Sequence
from functools import partial

import torch

from benchmarks.accuracy import list_model_overrides
from benchmarks.measure import format_duration, limit_threads, measure_median_times
from benchmarks.runs import print_table
from psd_torch.settings.compose import compose_settings
from psd_torch.training.run_setup import build_initial_model

CLIP_SECONDS = (1, 5, 30)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.pretrained_speed", description=__doc__)
    parser.add_argument("networks", nargs="+", help="Hugging Face names or ONNX files")
    networks = parser.parse_args(arguments).networks
    names = ["general", *(f"general+{network}" for network in networks)]
    settings = [compose_settings("train", list_model_overrides(name)) for name in names]
    rows = []
    with limit_threads(1):
        models = [build_initial_model(run, torch.device("cpu")) for run in settings]
        rate = models[0].sample_rate
        for seconds in CLIP_SECONDS:
            clip = 0.1 * torch.randn(seconds * rate, generator=torch.Generator().manual_seed(0))
            times = measure_median_times([partial(model.embed, clip, rate) for model in models])
            rows.append([f"{seconds} s", *map(format_duration, times)])
    print_table(["clip", *names], rows)


if __name__ == "__main__":
    main()
