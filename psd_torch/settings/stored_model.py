"""Combine a run's settings with those of the stored model that `model=` names."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from psd_torch.runtime.checks import SettingError, require, require_setting
from psd_torch.settings.branch import BranchSettings, NoCoderSettings
from psd_torch.settings.commands import RunSettings
from psd_torch.settings.frontend import PretrainedSettings
from psd_torch.settings.header import read_header
from psd_torch.settings.parse import parse_settings, to_plain


def parse_with_stored_model[Settings: RunSettings](
    schema: type[Settings], values: dict[str, Any], override_keys: Sequence[str]
) -> Settings:
    """Build `schema` from `values`, with the stored model's settings in place of the defaults.

    Args:
        override_keys: the keys that the user overrode.
    """
    stored = read_header(values["model"]).settings
    if "classifier" not in override_keys:
        changes = {
            name: value
            for name, value in values["classifier"].items()
            if f"classifier.{name}" in override_keys
        }
        head = to_plain(stored.classifier)
        if values.get("protocol", {}).get("kind") != "test":  # a new head uses current defaults
            head = {name: value for name, value in head.items() if value is not None}
        values = values | {"classifier": head | changes}
    settings = parse_settings(schema, values)
    main = stored.branches.get("main") or next(iter(stored.branches.values()))
    return replace(
        settings,
        experiment=stored.experiment,
        time_expansion=settings.time_expansion or stored.time_expansion,
        branches=_merge_branches(stored.branches, settings.branches),
        window=stored.window,
        frontend=main.frontend,
        bands=main.bands,
        whitening=main.whitening,
        coder=main.coder,
        pooling=main.pooling,
    )


def _merge_branches(
    stored: Mapping[str, BranchSettings], requested: Mapping[str, BranchSettings | None]
) -> dict[str, BranchSettings | None]:
    """Return the `stored` branches, updated with the null and pretrained ones in `requested`."""
    merged: dict[str, BranchSettings | None] = dict(stored)
    sample_rate = next(branch.frontend.sample_rate for branch in stored.values() if branch.frontend)
    for name, branch in requested.items():
        if branch is None:
            require_setting(
                name in stored,
                f"branches.{name}",
                f"is not a branch of the model, whose branches are {', '.join(stored)}",
            )
            merged[name] = None
        elif isinstance(branch.frontend, PretrainedSettings) and branch != stored.get(name):
            require_setting(
                isinstance(branch.coder, NoCoderSettings) and branch.whitening is None,
                f"branches.{name}",
                "must have no coder and no whitening, because model= learns no features",
            )
            frontend = replace(branch.frontend, sample_rate=sample_rate)
            merged[name] = replace(branch, frontend=frontend)
    if any(branch and branch.is_pretrained for branch in merged.values()):
        # `reject_unused_overrides` then accepts `+branch=`, whose value it cannot see.
        for name in sorted(requested.keys() - merged.keys() - {"main"}):
            raise SettingError(f"branches.{name}", "cannot be added: model= learns no features")
    require(any(merged.values()), "at least one branch of the model must not be null")
    return merged
