import os

import numpy as np
import pytest
import torch

import psd_torch
from psd_torch.datasets.demo import write_corpus
from psd_torch.runtime.devices import choose_device
from tests.commands import QUICK_LOGGED_OVERRIDES, run_cli


def pytest_configure(config):
    # Tests run in parallel, so limit each test and each of its subprocesses to one thread.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    # This initialises a usable GPU before the first command on the CPU can hide it from the driver.
    has_gpu = choose_device().type == "cuda"
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PSD_TORCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def seeded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    np.random.seed(0)  # for estimators without a random_state
    torch.set_num_threads(1)  # it affects rounding, and benchmarked libraries change it


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Four classes of eight clips, 6 s each."""
    return write_corpus(tmp_path_factory.mktemp("corpus"), clips=8, seconds=6)


@pytest.fixture(scope="session")
def trained(corpus, tmp_path_factory, private_cache):
    """The output directory of a finished training run."""
    directory = tmp_path_factory.mktemp("trained")
    assert (
        run_cli(
            "train", f"data.root={corpus}", f"output_dir={directory}", *QUICK_LOGGED_OVERRIDES
        ).status
        == 0
    )
    return directory


@pytest.fixture
def model(trained):
    return psd_torch.load(trained / "model.safetensors")
