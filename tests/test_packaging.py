import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from psd_torch.datasets.demo import write_corpus
from tests.commands import (
    BASE_OVERRIDES,
    ROOT,
    read_csv,
    start_process,
    wait_for_process,
)

pytestmark = pytest.mark.slow


def test_wheel_trains_and_predicts_outside_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall("site")
    # Copy the kernels with their cache and modification times, since compiling takes a minute.
    kernels = Path("site/psd_torch/kernels")
    assert {path.name for path in kernels.glob("*.py")} == {
        path.name for path in (ROOT / "psd_torch/kernels").glob("*.py")
    }
    shutil.copytree(ROOT / "psd_torch/kernels", kernels, dirs_exist_ok=True)
    environment = {"PYTHONPATH": str(tmp_path / "site")}
    config_directory = wait_for_process(
        start_process(
            "python", "-c", "from psd_torch.cli.main import *; print(CONFIG_DIR)", **environment
        )
    )
    assert config_directory.startswith(environment["PYTHONPATH"])
    small_corpus = write_corpus(tmp_path / "audio", clips=3, seconds=2)
    arguments = "model=general", f"data.root={small_corpus}", "training.frames.steps=0"
    output = wait_for_process(
        start_process("psd-train", *arguments, "output_dir=run", *BASE_OVERRIDES, **environment)
    )
    assert "model.safetensors" in output.splitlines()[-1]
    clip = min(small_corpus.glob("*/*.wav"))
    arguments = "model=run", f"input={clip}", "output_dir=labels"
    wait_for_process(start_process("psd-predict", *arguments, **environment))
    assert [row["label"] for row in read_csv("labels/predictions.csv")] == [clip.parent.name]
