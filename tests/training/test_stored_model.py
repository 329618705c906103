"""Test runs that start from a stored model."""

import json
import shutil
from pathlib import Path

import av
import pytest
import torch

import psd_torch
from psd_torch.settings.header import BUNDLED_MODEL_PATHS
from tests.commands import BASE_OVERRIDES, ROOT, run_cli, run_cli_checked, run_cli_evaluate
from tests.signals import make_notes
from tests.sounds import write_audio_file

STORED_SISC = ROOT / "tests" / "stored" / "version_1_sisc.safetensors"


def test_new_head_leaves_extractor_unchanged(trained, model, tmp_path):
    for k in range(8):
        name, frequency_hz = [("low", 110), ("high", 620)][k % 2]
        write_audio_file(tmp_path / "audio" / name / f"{k}.wav", make_notes(frequency_hz, 1, k))
    run_cli_checked(
        "train", f"model={trained}", "data.root=audio", "classifier.C=0.1", "output_dir=run"
    )
    new_model = psd_torch.load("run")
    torch.testing.assert_close(
        new_model.extractor.state_dict(), model.extractor.state_dict(), atol=0, rtol=0
    )
    assert new_model.classes == ["high", "low"] and new_model.settings.classifier.C == 0.1
    assert new_model.classify(new_model.features(make_notes(110, 1, 99), 22050))[0] == "low"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "head"),
    [
        ("classifier.shrinkage=0.5", {"kind": "gda", "shrinkage": 0.5, "vote": "product"}),
        ("classifier=svm", {"kind": "svm", "C": None, "vote": "majority"}),
    ],
)
def test_evaluation_reports_stored_settings_and_uses_stored_head(corpus, override, head):
    report = run_cli_evaluate(
        f"data.root={corpus}", f"model={STORED_SISC}", "protocol.folds=2", override, *BASE_OVERRIDES
    )
    settings = report["settings"]
    assert settings["classifier"] == head and list(head)[1] in report["classifier"][0]
    assert settings["coder"]["kind"] == "sisc" and settings["experiment"] != "octave"


@pytest.mark.slow
def test_stored_model_is_scored_without_refitting(trained, model, corpus):
    paths = sorted(corpus.glob("*/*.wav"))
    labels = [path.parent.name for path in paths[:-3]] + ["new"] * 3
    rows = [f"{path},{labels[k]},{['train', 'test'][k % 2]}" for k, path in enumerate(paths)]
    Path("m.csv").write_text("\n".join(["path,label,split", *rows]))
    report = run_cli_evaluate(
        "data.root=m.csv", f"model={trained}", "protocol=test", *BASE_OVERRIDES
    )
    expected = model.predict(paths[1::2])
    assert [row["predicted"] for row in report["predictions"]] == expected
    assert report["accuracy"] == sum(map(str.__eq__, expected, labels[1::2])) / 16
    assert report["tested"] == 16 and report["settings"]["experiment"] == "octave"


@pytest.mark.parametrize(
    "overrides",
    [
        "window.seconds=2",
        "experiment=mfcc",
        "coder.atoms=9",
        "+branch=rhythm",
        "training.dictionary.steps=5",
        "protocol=test classifier.C=1",
    ],
)
def test_ineffective_override_of_stored_model_is_rejected(trained, corpus, overrides):
    error = run_cli("evaluate", f"data.root={corpus}", f"model={trained}", *overrides.split()).error
    assert "no effect" in error and overrides.split()[-1].lstrip("+").split("=")[0] in error


@pytest.mark.slow
def test_version_1_checkpoint_resumes(corpus):
    """The stored run stopped after two of four dictionary steps."""
    stored = ROOT / "tests" / "stored" / "stopped_1"
    shutil.copytree(stored, "run")
    settings = json.loads(Path("run/settings.json").read_text())
    settings["data"]["root"] = str(corpus)
    Path("run/settings.json").write_text(json.dumps(settings))
    run_cli_checked("train", "resume=run", "trainer.accelerator=cpu")
    model = psd_torch.load("run")
    expected = torch.tensor(json.loads((stored / "finished_atoms.json").read_text()))
    actual = model.extractor.branch_list[0].coder.dictionary.atoms
    assert (actual * expected).sum(-1).min() > 0.999
    assert not model.settings.window.skip_silence


@pytest.mark.slow
def test_bundled_model_decodes_once_and_matches_its_renamed_copy(corpus, monkeypatch):
    open_calls, real_open = [], av.open
    monkeypatch.setattr(
        av, "open", lambda *args, **kwargs: open_calls.append(1) or real_open(*args, **kwargs)
    )
    shutil.copy(BUNDLED_MODEL_PATHS["general"], "copy.safetensors")
    heads = []
    for index, name in enumerate(["general", "copy.safetensors"]):
        run_cli_checked(
            "train",
            f"model={name}",
            f"data.root={corpus}",
            f"output_dir={index}",
            "cache.dir=c",
            *BASE_OVERRIDES,
        )
        heads.append(psd_torch.load(str(index)).head.state_dict())
    assert len(open_calls) == len(list(corpus.glob("*/*.wav")))
    torch.testing.assert_close(*heads)


def test_ridge_rejects_folds_setting(corpus):
    result = run_cli("train", "model=general", f"data.root={corpus}", "training.classifier.folds=5")
    assert "would have no effect" in result.error
