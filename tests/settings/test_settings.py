import dataclasses
import json
import shlex
from pathlib import Path

import pytest
from hydra.core.config_store import ConfigStore
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors import safe_open

from psd_torch import InputError
from psd_torch.settings import version_1
from psd_torch.settings.arguments import CONFIG_DIR
from psd_torch.settings.commands import TrainSettings
from psd_torch.settings.compose import compose_settings
from psd_torch.settings.model import ModelSettings
from psd_torch.settings.parse import parse_settings, to_plain
from tests.commands import BASE_OVERRIDES, ROOT, run_cli_checked
from tests.models import compose_train_settings


@pytest.mark.parametrize("name", sorted(path.stem for path in CONFIG_DIR.glob("experiment/*.yaml")))
def test_experiment_settings_round_trip_through_json_without_defaults(name):
    composed = compose_train_settings(f"experiment={name}")
    assert (
        parse_settings(TrainSettings, json.loads(json.dumps(to_plain(composed))), complete=True)
        == composed
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        composed.window.seconds = 1


def test_parse_complete_rejects_model_settings_with_missing_key(trained):
    with safe_open(trained / "model.safetensors", "pt") as file:
        stored = json.loads(file.metadata()["settings"])
    assert stored["branches"]["main"]["bands"].pop("centre") is None
    with pytest.raises(InputError, match=r"branches\.main\.bands\.centre is missing"):
        parse_settings(ModelSettings, stored, complete=True)


def test_upgrade_settings_uses_version_1_defaults():
    branch = {"frontend": {"kind": "mel", "compression": "log", "contrast": None}, "bands": {}}
    branch |= {"whitening": None, "coder": {"kind": "sisc"}, "pooling": {}}
    stored = {"branches": {"main": branch}, "window": {"seconds": 5, "overlap": 0.5}}
    stored |= {"classifier": {"kind": "tagger", "C": 2}, "time_expansion": 1.0}
    upgraded = parse_settings(ModelSettings, version_1.upgrade_settings(stored), complete=True)
    coder = upgraded.branches["main"].coder
    assert (coder.atoms, coder.sparsity, upgraded.classifier.C) == (64, 0.3, 2)


def test_upgrade_settings_tightens_tolerance_of_exact_codes():
    stored = to_plain(compose_train_settings("coder.codes=exact").model_settings)
    upgraded = parse_settings(ModelSettings, version_1.upgrade_settings(stored))
    assert upgraded.branches["main"].coder.tolerance < 0.005


def test_compose_settings_restores_hydra_config_store():
    before = set(ConfigStore.instance().repo)
    compose_train_settings()
    assert set(ConfigStore.instance().repo) == before


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.text(st.sampled_from(list("a1 ,=:'\"\\$(){}[]~%#*?&é音\t")), min_size=1, max_size=9))
@pytest.mark.slow
def test_compose_settings_keeps_existing_path_verbatim(name):
    directory = Path("in", name)
    directory.mkdir(parents=True, exist_ok=True)
    composed = compose_settings("predict", [f"model={directory}", f"input={directory}"])
    assert composed.input == str(directory.absolute())


@pytest.mark.slow
def test_command_logged_by_sweep_reproduces_run(corpus, tmp_path, monkeypatch):
    Path("my conf/experiment").mkdir(parents=True)
    experiment_yaml = (ROOT / "conf/experiment/mfcc.yaml").read_text() + "window: {seconds: 2}\n"
    Path("my conf/experiment/custom.yaml").write_text(experiment_yaml)
    Path("my audio").symlink_to(corpus)
    overrides = (
        "experiment=custom",
        "data.root=my audio",
        "classifier.C=0.1,1",
        "output_dir=sweep",
        "training.frames.steps=0",
        *BASE_OVERRIDES,
    )
    stderr = run_cli_checked("train", "-m", "--config-dir", "my conf", *overrides).err
    line = next(line for line in stderr.splitlines() if line.startswith("Run 1: "))

    monkeypatch.chdir("my conf")
    run_cli_checked("train", *shlex.split(line)[3:], "output_dir=again")
    original_bytes = (tmp_path / "sweep/1/model.safetensors").read_bytes()
    assert Path("again/model.safetensors").read_bytes()[-1000:] == original_bytes[-1000:]
    assert json.loads(Path("again/settings.json").read_text())["window"]["seconds"] == 2
