"""Locate the files of a pretrained network, and verify them against a model's settings."""

import contextlib
import functools
import hashlib
import importlib.util
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from psd_torch.runtime.checks import SettingError, require_setting
from psd_torch.runtime.paths import make_absolute
from psd_torch.settings.frontend import PretrainedSettings

# No other file of a Hugging Face model is downloaded: neither code nor pickled weights.
WEIGHTS_NAME = "model.safetensors"
FILE_NAMES = ("config.json", WEIGHTS_NAME, "preprocessor_config.json")


class NetworkFiles(NamedTuple):
    path: Path  # an ONNX file, or the directory of a Hugging Face model
    checksum: str


def locate_network(settings: PretrainedSettings) -> tuple[NetworkFiles, PretrainedSettings]:
    """Find or download the network, and compare it with any `checksum` in `settings`.

    Returns:
        Its files, and the `settings` with its absolute path or its commit, and its checksum.
    """
    name, revision = settings.network, settings.revision
    require_setting(name, "network", "must be a Hugging Face model's name, or a path")
    path = make_absolute(name)
    if (
        path.suffix == ".onnx"
        or name.startswith(("/", ".", "~"))
        or (path.is_dir() and not revision)
    ):
        name = str(path)
        require_setting(path.is_file() or path.is_dir(), "network", f"{name} does not exist")
        require_setting(revision is None, "revision", f"must be null for the local network {name}")
    else:
        path = _download_snapshot(name, revision, is_pinned=settings.checksum is not None)
        revision = path.name
    require_setting(
        path.is_file() or (path / WEIGHTS_NAME).is_file(),
        "network",
        f"{name} has no {WEIGHTS_NAME}; sharded or pickled weights are not loaded",
    )
    checksum = compute_checksum(path)
    require_setting(
        settings.checksum in (None, checksum),
        "network",
        f"{name} has changed since the model was trained: its checksum is {checksum[:12]}, not "
        f"{str(settings.checksum)[:12]}. Restore the original network, or train again",
    )
    pinned = replace(settings, network=name, revision=revision, checksum=checksum)
    return NetworkFiles(path, checksum), pinned


def compute_checksum(path: Path) -> str:
    """Return the SHA-256 of a file, or that of the digests of a directory's `FILE_NAMES`."""
    if path.is_file():
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    digests = (compute_checksum(path / name) for name in FILE_NAMES if (path / name).is_file())
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def require_package(package: str, extra: str) -> None:
    require_setting(
        importlib.util.find_spec(package),
        "network",
        f"needs the package {package}; in a checkout, pip install '.[{extra}]'",
    )


@functools.cache
def _download_snapshot(name: str, revision: str | None, is_pinned: bool) -> Path:
    """Return the cache directory of a model on the hub, whose name is the commit hash.

    A pinned model that is already in the cache needs no connection.
    """
    require_package("transformers", "pretrained")
    from huggingface_hub import snapshot_download

    download = functools.partial(
        snapshot_download, name, revision=revision, allow_patterns=list(FILE_NAMES)
    )
    try:
        if is_pinned:
            with contextlib.suppress(FileNotFoundError):
                return Path(download(local_files_only=True))
        return Path(download())
    except Exception as error:  # the hub and its HTTP client share no base class
        cause = str(error).strip().partition("\n")[0]
        raise SettingError(
            "network", f"{name} is not a local path, and cannot be downloaded: {cause}"
        ) from None
