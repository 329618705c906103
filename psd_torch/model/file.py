"""`model.safetensors`: tensors, with the settings and the classes as JSON metadata."""

import hashlib
import json
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from psd_torch.frontend.pretrained import PretrainedTransform
from psd_torch.heads.kinds import build_head
from psd_torch.heads.open_set import build_open_set_head
from psd_torch.model.extractor import Extractor
from psd_torch.model.frames import FrameHead
from psd_torch.model.model import Model
from psd_torch.runtime.atomic import write_atomically
from psd_torch.runtime.checks import InputError, require
from psd_torch.runtime.seeding import seed_torch
from psd_torch.runtime.targets import check_trusted
from psd_torch.settings.classifier import HeadSettings
from psd_torch.settings.header import FORMAT_VERSION, Header, parse_header, read_header
from psd_torch.settings.model import ModelSettings
from psd_torch.settings.parse import to_plain
from psd_torch.tasks.registry import load_task

FEATURE_PREFIXES = ("extractor.", "embedding.")
# The format version that added each tensor. In an older file it keeps its initial value.
ADDED_IN_VERSION = {
    "embedding.": 2,
    "embedding.nuisance": 3,
    "head.offset": 4,
    "head.level_range": 4,
}


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Write a model to a file atomically.

    Args:
        model: from `fit` or `load`, or the `model_` of a `SparseFeatures`.
        path: the output file, which is replaced if it exists.

    Raises:
        InputError: if a module was replaced or added, since the file could not restore it.

    Example:
        >>> psd_torch.save(psd_torch.load("general"), "copy.safetensors")
    """
    tensors = {name: value.cpu().contiguous() for name, value in model.state_dict().items()}
    metadata = {
        "format": "psd_torch",
        "format_version": str(FORMAT_VERSION),
        "settings": json.dumps(to_plain(_pin_networks(model))),
        "classes": json.dumps(model.classes),
        "tags": json.dumps(model.task.multi_label),
        "task": model.task.name,
    }
    if model.background is not None:
        metadata["background"] = model.background
    if model.extractor.min_stationary_loudness is not None:
        metadata["faintest"] = json.dumps(model.extractor.min_stationary_loudness)
    if model.extractor.tuned_clips:
        metadata["tuned_clips"] = " ".join(sorted(model.extractor.tuned_clips))
    if model.frame_head is not None:
        metadata["frames"] = json.dumps(to_plain(model.frame_head.settings))
    metadata["checksum"] = _compute_checksum(tensors, metadata)
    file = Path(path).expanduser()
    _require_restorable(model, parse_header(file, metadata), tensors)
    write_atomically(file, safetensors.torch.save(tensors, metadata))


def _pin_networks(model: Model) -> ModelSettings:
    """Return the model's settings, with the revision and checksum of each pretrained network."""
    branches = dict(model.settings.branches)
    for name, branch in zip(model.extractor.branches, model.extractor.branch_list, strict=True):
        transform = branch.frontend.transform
        if isinstance(transform, PretrainedTransform) and branch.settings.is_pretrained:
            branches[name] = replace(branch.settings, frontend=transform.pinned_settings)
    return replace(model.settings, branches=branches)


def _require_restorable(model: Model, header: Header, tensors: dict[str, Tensor]) -> None:
    """Raise unless loading would rebuild every module of `model`. A model file stores no code."""
    restored = _build_model(header, Model, header.settings, tensors)
    restored_modules = dict(restored.named_modules())
    for name, module in list(model.named_modules())[1:]:
        expected_type = type(restored_modules.get(name))
        require(
            type(module) is expected_type and "forward" not in vars(module),
            f"cannot save {name}, a {type(module).__name__} that the model's settings do not "
            "describe; a model file holds no code, so name that class by _target_ in training",
        )
    try:
        restored.load_state_dict(tensors)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()
        raise InputError(f"cannot save tensors that differ from the settings: {cause}") from None


def read_model[ModelT: Model](
    path: str | os.PathLike[str],
    model_class: type[ModelT],
    time_expansion: float | None = None,
    new_head: HeadSettings | None = None,
    trusted_modules: Collection[str] = (),
) -> ModelT:
    """Build a frozen model, on the CPU, from a file or a training run's directory.

    Args:
        new_head: the head that is to be fitted. The stored heads are dropped if they differ.
        trusted_modules: the only modules that the model's parts may be imported from.
    """
    header = read_header(path)
    check_trusted(header.path, to_plain(header.settings), trusted_modules)
    tensors, settings = _read_tensors(header), header.settings
    standardisation = [tensors[name] for name in ("head.mean", "head.deviation") if name in tensors]
    if time_expansion is not None:
        settings = replace(settings, time_expansion=time_expansion)
    if new_head not in (None, settings.classifier):
        header, settings = replace(header, classes=[]), replace(settings, classifier=new_head)
        tensors = {
            name: value for name, value in tensors.items() if name.startswith(FEATURE_PREFIXES)
        }
    model = _build_model(header, model_class, settings, tensors)
    has_embedding = "embedding.axes" in tensors
    tensors.pop("head.leniency", None)  # format 3 scaled the limit of novelty by the duration
    for name, initial_value in model.state_dict().items():
        if any(
            name.startswith(prefix)
            for prefix, version in ADDED_IN_VERSION.items()
            if header.version < version
        ):
            tensors.setdefault(name, initial_value)
    try:
        model.load_state_dict(tensors)
    except RuntimeError:
        raise InputError(
            f"{header.path} is damaged: its tensors do not match its settings"
        ) from None
    if standardisation and not has_embedding:
        model.embedding.set_standardisation(*standardisation)
    return model.requires_grad_(False).eval()


def _build_model[ModelT: Model](
    header: Header,
    model_class: type[ModelT],
    settings: ModelSettings,
    tensors: dict[str, Tensor],
) -> ModelT:
    """Build the modules that a file describes, with their initial values."""
    with seed_torch():
        extractor = Extractor(settings, design=False)
        extractor.tuned_clips = frozenset(header.metadata.get("tuned_clips", "").split())
        if not header.classes:
            return model_class(settings, extractor)
        sizes = extractor.dim, len(header.classes), header.tags
        open_set_head = None
        if any(name.startswith("guard.") for name in tensors):
            open_set_head = build_open_set_head(*sizes, bounded=header.version > 2)
        model = model_class(
            settings,
            extractor,
            build_head(settings.classifier, *sizes),
            header.classes,
            open_set_head,
            header.metadata.get("background"),
            task=load_task(header.metadata["task"]) if "task" in header.metadata else None,
        )
        extractor.min_stationary_loudness = json.loads(header.metadata.get("faintest", "null"))
        if header.frames is not None:
            is_event = [name != model.background for name in header.classes]
            model.frame_head = FrameHead(extractor, header.frames, is_event, header.tags)
    return model


def _read_tensors(header: Header) -> dict[str, Tensor]:
    try:
        tensors = safetensors.torch.load(header.path.read_bytes())
        is_intact = _compute_checksum(tensors, header.metadata) == header.checksum
    except (SafetensorError, KeyError, TypeError):
        is_intact = False
    require(is_intact, f"{header.path} is damaged: it is truncated, or does not match its checksum")
    if header.version == 1:
        return {_upgrade_version_1_name(name): value for name, value in tensors.items()}
    return tensors


def _upgrade_version_1_name(name: str) -> str:
    prefix, _, suffix = name.partition(".")
    return f"head.{suffix}" if prefix == "classifier" else f"extractor.{name}"


def _compute_checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    text = metadata["settings"] + metadata["classes"] + metadata.get("tags", "")
    optional_names = "background", "frames", "faintest", "task", "tuned_clips"
    text += "".join(metadata.get(name, "") for name in optional_names)
    digest = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].numpy().tobytes())
    return digest.hexdigest()
