"""Reading a model file's metadata without importing torch."""

import hashlib
import json
import os
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath

from safetensors import SafetensorError, safe_open

from psd_torch.runtime.checks import InputError, SettingError, require
from psd_torch.settings.branch import BranchSettings
from psd_torch.settings.detection import FrameSettings
from psd_torch.settings.frontend import PretrainedSettings
from psd_torch.settings.model import ModelSettings
from psd_torch.settings.parse import parse_settings
from psd_torch.settings.version_1 import upgrade_settings

FORMAT_VERSION = 5
MODEL_FILE_NAME = "model.safetensors"
DEFAULT_MODEL_NAME = "general"
BUNDLED_MODEL_PATHS = {
    name: Path(__file__).resolve().parents[1] / "model" / f"{name}.safetensors"
    for name in (DEFAULT_MODEL_NAME, "general-1")
}


@dataclass(frozen=True)
class Header:
    path: Path
    version: int
    settings: ModelSettings  # upgraded to the current format version
    classes: list[str]
    tags: bool  # whether the model is multi-label
    frames: FrameSettings | None  # None if the model has no frame head
    checksum: str  # uniquely identifies the model
    metadata: dict[str, str]  # as stored

    def compute_feature_key(self, time_expansion: float | None) -> str:
        """Return the key of stored features and indexes for this model and `time_expansion`."""
        if time_expansion in (None, self.settings.time_expansion):
            return self.checksum
        return hashlib.sha256(f"{self.checksum} {time_expansion}".encode()).hexdigest()


def is_bundled_model_name(path: object) -> bool:
    """Return whether `path` names a bundled model that no local model of that name shadows."""
    if not isinstance(path, str) or path not in BUNDLED_MODEL_PATHS:
        return False
    return not (Path(path).is_file() or Path(path, MODEL_FILE_NAME).exists())


def find_bundled_model_name(checksum: str) -> str | None:
    """Return the name of the bundled model whose checksum starts with `checksum`, or None."""
    matching_names = (
        name
        for name, file in BUNDLED_MODEL_PATHS.items()
        if read_header(file).checksum.startswith(checksum)
    )
    return next(matching_names, None)


def read_header(path: str | os.PathLike[str]) -> Header:
    """Read the header of a model, given its file, its run directory or a bundled model's name."""
    file = (
        BUNDLED_MODEL_PATHS[str(path)] if is_bundled_model_name(path) else Path(path).expanduser()
    )
    file = file / MODEL_FILE_NAME if file.is_dir() else file
    require(file.is_file(), f"there is no model file at {file}")
    invalid_file_message = f"{file} is not a psd_torch model, or it is damaged"
    try:
        with safe_open(file, "numpy") as stored:
            metadata = stored.metadata()
        is_psd_torch, version = metadata["format"] == "psd_torch", int(metadata["format_version"])
    except (SafetensorError, ValueError, KeyError, TypeError):
        raise InputError(invalid_file_message) from None
    require(is_psd_torch, invalid_file_message)
    require(
        version <= FORMAT_VERSION,
        f"{file} has format version {version}, from a newer release; the maximum supported "
        f"version is {FORMAT_VERSION}. Upgrade psd_torch",
    )
    try:
        header = parse_header(file, metadata)
    except SettingError as error:
        raise InputError(f"{file} is damaged, or from a newer release: {error}") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(invalid_file_message) from None
    branches = {
        name: _relocate_network(branch, file.absolute().parent)
        for name, branch in header.settings.branches.items()
    }
    return replace(header, settings=replace(header.settings, branches=branches))


def _relocate_network(branch: BranchSettings, directory: Path) -> BranchSettings:
    """If a branch's local network is missing, use the one with its name in `directory`, if any."""
    frontend = branch.frontend
    if not isinstance(frontend, PretrainedSettings) or frontend.revision is not None:
        return branch
    candidate = directory / PureWindowsPath(frontend.network).name  # accepts either separator
    if os.path.exists(frontend.network) or not os.path.exists(candidate):
        return branch
    return replace(branch, frontend=replace(frontend, network=str(candidate)))


def parse_header(file: Path, metadata: dict[str, str]) -> Header:
    """Parse the `metadata` of a model file, and upgrade that of an earlier format version."""
    version, stored = int(metadata["format_version"]), json.loads(metadata["settings"])
    if version == 1:
        tags, stored = stored["classifier"]["kind"] == "tagger", upgrade_settings(stored)
    else:
        tags = json.loads(metadata["tags"])
    if version < 3:
        stored |= {"time_expansion": 1.0}
        if (head := stored["classifier"])["kind"] == "ridge":
            head["bounded"] = False
            head["rooms"] = [0.25, 0.5, 0.8, 1.2] if head["noise_db"] else []
    if version < 4 and stored["classifier"]["kind"] == "novelty":
        stored["classifier"]["window_seconds"] = None
    if version < 5:
        for coder in (branch["coder"] for branch in stored["branches"].values()):
            coder |= {"target_l0": None} if coder["kind"] != "none" else {}
            coder |= {"encoder": None} if coder["kind"] == "psd" else {}
    settings = parse_settings(ModelSettings, stored, complete=True)
    classes = json.loads(metadata["classes"])
    frames = None
    if "frames" in metadata:
        added_fields = {"reads_codes": True} if version < 4 else {}
        frames = parse_settings(
            FrameSettings, json.loads(metadata["frames"]) | added_fields, complete=True
        )
    return Header(file, version, settings, classes, tags, frames, metadata["checksum"], metadata)
