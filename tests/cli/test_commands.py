import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import psd_torch
from psd_torch.settings.arguments import CONFIG_DIR
from psd_torch.settings.compose import compose_settings
from psd_torch.settings.parse import flatten_settings, get_union_members, to_plain
from psd_torch.settings.schemas import SCHEMA_UNION_BY_GROUP
from tests.commands import (
    BASE_OVERRIDES,
    QUICK_OVERRIDES,
    read_csv,
    run_cli,
    run_cli_checked,
)
from tests.signals import make_notes
from tests.sounds import write_audio_file

VARIANTS = [
    *(f"experiment={path.stem}" for path in sorted((CONFIG_DIR / "experiment").glob("*.yaml"))),
    *(
        f"{group}={schema.kind}"
        for group in ("classifier", "frontend", "coder")
        for schema in get_union_members(SCHEMA_UNION_BY_GROUP[group])
        if schema.kind not in ("svm", "constant_q", "psd")  # covered by experiment=octave
        and schema.kind not in ("novelty", "regression")  # these do not predict the classes
        and schema.kind not in ("custom", "pretrained")  # these need a class or a network
    ),
    "classifier=svm_wide",
    "bands.shared=true bands.centre=patch pooling.zones=2 whitening={keep:16,normalise:0.1}",
    "experiment=sisc trainer.precision=16-mixed",
    "coder.codes=exact",
    "coder.encoder_steps=3",
    "+branch=rhythm",
    "experiment=sisc whitening={keep:16}",
    "experiment=multiscale +branch=rhythm branches.gesture=null coder.atoms=8 classifier=multiexp",
    "experiment=sisc coder.update=gradient coder.codes=exact coder.max_iterations=10",
    "experiment=sisc coder.solver=feature_sign coder.sparsity=4 training.encoder.pool=4",
    "training.dictionary.steps=0",
    "frontend.frame_length=1024",
    "frontend.contrast=null",
    "window.overlap=0",
    "trainer.precision=bf16-mixed",
    "trainer.gradient_clip_val=1.0",
    "trainer.max_epochs=1",
    "trainer.fast_dev_run=true",
]


@pytest.fixture(scope="module")
def pitch_corpus(tmp_path_factory):
    """Two classes that any features should separate: low notes and high notes."""
    root = tmp_path_factory.mktemp("registers")
    for k in range(12):
        name, frequency_hz = [("low", 110), ("high", 620)][k % 2]
        write_audio_file(root / name / f"{k}.wav", make_notes(frequency_hz, seconds=2, seed=k))
    return root


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_train_with_every_config_classifies_new_clips(pitch_corpus, variant, device):
    overrides = [*variant.split(), f"trainer.accelerator={device.type}", *BASE_OVERRIDES]
    overrides += ["training.frames.pool=2", "training.frames.batch_size=2"]
    if variant.startswith(("frontend=", "coder=sisc")):
        overrides.append("bands.width=null")
    if variant == "experiment=chords":  # these classes are not chords
        overrides.append("training.classifier.transpose=false")
    if variant in ("coder=sisc", "frontend=waveform"):
        overrides.append("coder.sparsity=0.1")
    if compose_settings("train", overrides).learns_features:
        overrides += ["coder.atoms=16"] * ("sisc" in variant)
        batch_size = 4 if "sisc" in variant else 64
        overrides += ["trainer.max_steps=3", f"training.dictionary.batch_size={batch_size}"]
        overrides += [f"training.encoder.batch_size={batch_size}"] * ("codes=exact" not in variant)
    run_cli_checked("train", f"data.root={pitch_corpus}", "output_dir=run", *overrides)

    model = psd_torch.load("run")
    stored = dict(flatten_settings(to_plain(model.settings)))
    for name, value in flatten_settings(
        to_plain(compose_settings("train", overrides).model_settings)
    ):
        assert stored[name] == value
    new_features = [
        model.extract(make_notes(frequency_hz, 2, seed=99), 22050) for frequency_hz in (110, 620)
    ]
    assert new_features[0].values.any() and new_features[0].values.isfinite().all()
    # Per-sample statistics do not encode pitch unless the dictionary spans time.
    if variant != "frontend=waveform":
        assert [model.judge(features).label for features in new_features] == ["low", "high"]


@pytest.mark.slow
def test_sweep_writes_one_directory_per_run(corpus):
    root = shutil.copytree(corpus, "a,b")
    sweep_override = "coder.atoms=8,16"
    table = run_cli_checked(
        "train", "-m", f"data.root={root}", sweep_override, "output_dir=sweep", *QUICK_OVERRIDES
    ).out
    assert table.split()[:3] == ["run", "coder.atoms", "reconstruction_error"]
    assert [row["coder.atoms"] for row in read_csv("sweep/sweep.csv")] == ["8", "16"]
    assert [psd_torch.load(f"sweep/{k}").dim for k in (0, 1)] == [32, 64]
    assert json.loads(Path("sweep/1/settings.json").read_text())["coder"]["atoms"] == 16


@pytest.mark.parametrize(
    "name", ["2024", "a b, (c) & 'd'", "音楽=[1]", "${x}", "100%", "\udce9", "a\\b"], ids=ascii
)
def test_path_overrides_need_no_quoting(name, tmp_path, monkeypatch):
    (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    for path_argument in (name, f"~/{name}"):
        assert compose_settings("train", [f"data.root={path_argument}"]).data.root == str(
            tmp_path / name
        )


@pytest.mark.parametrize(
    ("setting", "expected_message"),
    [
        ("coder.sparsty=1", "did you mean coder.sparsity"),
        ("experiment=octaves", "must be one of"),
        ("coder.sparsity=-1", "coder.sparsity must be"),
        ("coder.sparsity=high", "coder.sparsity must be"),
        ("coder.sparsity=1,2", "add -m"),
        ("coder.atoms=0", "coder.atoms must be"),
        ("frontend.n_bins=400", "Nyquist"),
        ("frontend.contrast.bins=4", "odd"),
        ("bands.width=200", "bands.width"),
        ("window.overlap=1", "window.overlap"),
        ("classifier.C=0", "classifier.C"),
        ("training.encoder.batch_size=0", "training.encoder.batch_size"),
        ("trainer.max_stepz=1", "trainer.max_stepz"),
        ("trainer.devices=0", "trainer.devices"),
        ("trainer.precision=7", "trainer.precision"),
        ("trainer.precision=bf16-true", "bf16-mixed"),
        ("trainer.max_time=soon", "DD:HH:MM:SS"),
        ("trainer.callbacks=3", "trainer.callbacks"),
        ("+nonsense=1", "nonsense is not a setting"),
        ("+bands.widht=3", "did you mean width"),
        ("classifier.shrinkage=0.5", "classifier.shrinkage is not a setting"),
        ("pooling.zones=2", "bands.shared"),
        ("protocol=test", "model="),
        ("data.audio_dir=.", "no manifest"),
        ("bands.centre=time", "leaves nothing"),
        ("seed=-1", "seed"),
        ("whitening={keep:99}", "whitening.keep"),
        ("branches.main=null", "at least one branch"),
        ("coder.encoder_steps=0", "coder.encoder_steps"),
        ("protocol.folds=1", "protocol.folds"),
        ("protocol.folds=33", "the 33 folds need as many"),
        ("protocol=split", "needs a manifest"),
        ("data.root=nowhere", "does not exist"),
        ("data.root=.", "no audio files"),
        ("my_audio", "name=value"),
    ],
)
def test_invalid_setting_prints_one_line_error_before_decoding(corpus, setting, expected_message):
    with mock.patch("psd_torch.evaluation.evaluate.Corpus", side_effect=AssertionError):
        assert expected_message in run_cli("evaluate", f"data.root={corpus}", setting).error
    assert not list(Path().glob("outputs/*"))


def test_train_and_predict_reject_single_class_and_missing_arguments(corpus):
    shutil.copytree(corpus / "synthetic_fifths", "root/only")
    assert "single class" in run_cli("train", "data.root=root").error
    assert "model= is required" in run_cli("predict", "input=root").error
    assert "no run to resume" in run_cli("train", "resume=nowhere").error


@pytest.mark.parametrize("command", ["train", "evaluate", "extract", "predict", "inspect", "study"])
def test_help_does_not_import_torch(command):
    program = "import sys; sys.modules['torch'] = None; from psd_torch.cli import main; "
    program += f"main.{command}()"
    assert f"psd-{command} " in subprocess.check_output(
        [sys.executable, "-c", program, "--help"], text=True
    )


def test_rerun_after_disk_full_overwrites_partial_output(trained):
    model_path = Path(shutil.copy(trained / "model.safetensors", "model"))
    arguments = f"model={model_path}", "output_dir=o"

    def raise_disk_full(model, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with mock.patch("psd_torch.inference.export.export", raise_disk_full):
        assert "again" in run_cli("export", *arguments).error
    with mock.patch("psd_torch.inference.export.export") as export:
        run_cli_checked("export", *arguments)
    assert export.called and "already holds" in run_cli("export", *arguments).error
