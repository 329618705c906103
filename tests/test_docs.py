import doctest
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import psd_torch
from tests.commands import QUICK_LOGGED_OVERRIDES, ROOT, read_csv, run_cli_checked
from tests.recordings import make_random_events, write_recording

pytestmark = pytest.mark.slow

SHORT_TRAINING_OVERRIDES = (
    *QUICK_LOGGED_OVERRIDES,
    "trainer.max_steps=3",
    "training.encoder.pool=256",
)
SHORT_DETECTOR_OVERRIDES = ("training.frames={steps:40,pool:36,passes:14}",)


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_commands(page, *training_overrides):
    """Run the `psd-*` commands of `page` with shortened training, and return their count."""
    lines = [
        line
        for block in read_code_blocks(page, "bash")
        for line in block.replace("\\\n", " ").splitlines()
    ]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("psd-")]
    for program, *arguments in commands:
        learns_features = not any(argument.startswith("model=") for argument in arguments)
        extra_overrides = (
            SHORT_TRAINING_OVERRIDES
            if program in ("psd-train", "psd-evaluate") and learns_features
            else ()
        )
        if extra_overrides and not any("trainer.logger" in argument for argument in arguments):
            extra_overrides += ("trainer.logger=false",)
        extra_overrides += ("protocol.folds=2",) * (program == "psd-evaluate")
        extra_overrides += training_overrides * (program in ("psd-train", "psd-evaluate"))
        run_cli_checked(program.removeprefix("psd-"), *arguments, *extra_overrides)
    return len(commands)


@pytest.fixture(autouse=True)
def audio(corpus, seeded):
    shutil.copytree(corpus, "my_audio")
    shutil.copytree(corpus / "synthetic_fifths", "new_audio")


def test_readme_examples_train_and_predict():
    assert run_commands("README.md") == 3
    assert {row["label"] for row in read_csv("labels/predictions.csv")} == {"synthetic_fifths"}
    exec("\n".join(read_code_blocks("README.md", "python")), {})


def test_fine_tuning_example_keeps_frozen_encoders_on_small_corpus():
    for path in sorted(Path("my_audio").glob("*/*"))[::2]:
        path.unlink()
    assert run_commands("docs/fine-tuning.md") == 1
    assert json.loads(Path("tuned/summary.json").read_text())["fine_tuned"] == 0


def test_monitoring_examples_write_novelty_and_regression_outputs():
    shutil.copytree("new_audio", "normal_running")
    shutil.copytree("new_audio", "sorted/normal")
    shutil.copytree("my_audio/synthetic_sevenths", "sorted/rattle")
    shutil.copytree("my_audio/synthetic_triads", "today")
    files = sorted(Path("my_audio").glob("*/*"))[::2]
    Path("levels.csv").write_text(
        "path,label\n" + "".join(f"{f},{k}\n" for k, f in enumerate(files))
    )
    assert run_commands("docs/monitoring.md") == 7
    assert {row["label"] for row in read_csv("scores/predictions.csv")} <= {"normal", "unusual"}
    assert "roc_auc" in json.loads(Path("alarms/report.json").read_text())
    assert all(-5 < float(row["label"]) < 20 for row in read_csv("numbers/timeline.csv"))


def test_extending_examples_train_with_outside_parts():
    assert run_commands("docs/extending.md") == 2
    assert {row["label"] for row in read_csv("labels/predictions.csv")} == {"synthetic_fifths"}
    namespace = {}
    exec("\n".join(read_code_blocks("docs/extending.md", "python")), namespace)
    assert namespace["codes"].shape == (10, 128) and namespace["shifted"].shape == (1, 37, 16)


def test_training_examples_run_sweep():
    assert run_commands("docs/training.md") + run_commands("docs/configuration.md") == 3
    assert Path("sweep/1/model.safetensors").exists()


def test_inspecting_examples_write_figures(trained):
    shutil.copytree(trained, "run")
    for path in sorted(Path("new_audio").iterdir())[1:]:
        path.unlink()
    assert run_commands("docs/inspecting.md") == 2
    assert Path("clips/figures/input_1_prediction.pdf").exists()


def test_searching_examples_rank_query_file_first():
    shutil.copy(min(Path("new_audio").iterdir()), "bark.wav")
    assert run_commands("docs/searching.md") == 3
    best, *_ = read_csv("found/matches.1.csv")
    assert Path(best["path"]).name == min(Path("new_audio").iterdir()).name
    assert len(read_csv("found/matches.csv")) == 8 * 3
    namespace = {}
    exec("\n".join(read_code_blocks("docs/searching.md", "python")), namespace)
    assert namespace["vectors"].shape == (32, 256) and namespace["table"].cluster.nunique() == 4
    assert namespace["similarity"] < 0.9 and namespace["embeddings"].shape == (2, 40, 256)


def test_deploying_examples_match_model_predictions(trained, model):
    shutil.copytree(trained, "run")
    assert run_commands("docs/deploying.md") == 1
    for path in sorted(Path("my_audio").glob("*/*"))[::5]:
        shutil.copy(path, "bark.wav")
        namespace = {}
        exec("\n".join(read_code_blocks("docs/deploying.md", "python")), namespace)
        assert [namespace["label"]] == model.predict(path)
    assert str(ROOT).encode() not in Path("deployed/model.onnx").read_bytes()


def test_detecting_examples_detect_events_from_few_annotations():
    for seed, name in enumerate(["first", "second"]):
        events, seconds = make_random_events(["hum", "whistle"], 8, seed)
        write_recording(Path(f"labelled/{seed}.wav"), events[:4], events[4][0], seed)
        write_recording(Path(f"nights/{name}.wav"), events, seconds, seed, labelled=False)
        if name == "first":
            Path("nights/first.txt").write_text(
                "".join(f"{a}\t{b}\thum\n" for a, b, _ in events[:6:2])
            )
    write_recording(Path("field.wav"), [(1, 2, "hum"), (4, 5, "hum")], 7, 9, labelled=False)
    assert run_commands("docs/detecting.md", *SHORT_DETECTOR_OVERRIDES) == 6
    assert Path("found/annotations/field.txt").read_text().split()[2::3] == ["hum", "hum"]
    assert Path("pictures/figures/input_1_events.pdf").exists()
    assert json.loads(Path("measured/report.json").read_text())["event_f1"] > 0.8
    namespace = {}
    exec("\n".join(read_code_blocks("docs/detecting.md", "python")), namespace)
    assert (
        [event[:3] for event in namespace["live"]]
        == [event[:3] for event in namespace["events"]]
        != []
    )


def test_python_examples_return_documented_shapes(trained):
    shutil.copytree(trained, "run")
    namespace = {}
    exec("\n".join(read_code_blocks("docs/python.md", "python")), namespace)
    assert namespace["logits"].shape == (2, 4) and namespace["batch"].shape[0] == 8


@pytest.mark.parametrize("name", sorted(set(psd_torch.__all__) - {"InputError"}))
def test_public_name_has_passing_doctest(name):
    public_object = getattr(psd_torch, name)
    namespace = {name: public_object, "np": np, "psd_torch": psd_torch, "torch": torch}
    example = doctest.DocTestParser().get_doctest(
        public_object.__doc__, namespace, name, None, None
    )
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed and "Args:" in public_object.__doc__
