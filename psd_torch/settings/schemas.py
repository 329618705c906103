"""Registration of the dataclasses as Hydra configs, so that `conf/` repeats no default."""

import contextlib
import copy
import dataclasses
import secrets
import time
from collections.abc import Iterator
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from omegaconf import MISSING

from psd_torch.settings.branch import CoderSettings
from psd_torch.settings.classifier import HeadSettings
from psd_torch.settings.commands import SCHEMA_BY_COMMAND
from psd_torch.settings.data import DataSettings
from psd_torch.settings.evaluation import ProtocolSettings
from psd_torch.settings.frontend import FrontendSettings
from psd_torch.settings.parse import get_union_members, has_default, to_plain
from psd_torch.settings.training import TrainerSettings, TrainingSettings

SCHEMA_UNION_BY_GROUP = {
    "frontend": FrontendSettings,
    "coder": CoderSettings,
    "classifier": HeadSettings,
    "protocol": ProtocolSettings,
}
SCHEMA_BY_OPTION = {
    ("data", "local"): DataSettings,
    ("training", "default"): TrainingSettings,
    ("trainer", "default"): TrainerSettings,
}


@contextlib.contextmanager
def register_schemas() -> Iterator[None]:
    """Temporarily register each group's options and each `COMMAND_defaults` config with Hydra.

    They are stored as plain values, because OmegaConf supports neither overriding a frozen
    dataclass nor a union of dataclasses. `parse.py` validates the composed result.
    """
    Plugins.instance()  # plugins register their configs only once, so do it before the copy
    store: Any = ConfigStore.instance()
    previous_repo = store.repo  # the caller may also use Hydra
    store.repo = {name: copy.copy(entry) for name, entry in previous_repo.items()}
    # For --help, Hydra deep-copies the store about 100 times but never modifies it.
    store.__deepcopy__ = lambda memo: store
    try:
        _store_schemas(store)
        yield
    finally:
        store.repo = previous_repo
        vars(store).pop("__deepcopy__", None)


def _store_schemas(store: ConfigStore) -> None:
    for group, union in SCHEMA_UNION_BY_GROUP.items():
        for schema in get_union_members(union):
            store.store(schema.kind, to_plain(schema()), group, provider="psd_torch")
    for (group, name), schema in SCHEMA_BY_OPTION.items():
        store.store(name, to_plain(schema()), group, provider="psd_torch")
    output_directory = f"outputs/{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}"
    for command, schema in SCHEMA_BY_COMMAND.items():
        defaults = _get_defaults(schema) | {"output_dir": output_directory}
        store.store(f"{command}_defaults", defaults, provider="psd_torch")


def _get_defaults(schema: Any) -> dict[str, Any]:
    return {
        field.name: to_plain(field.default) if has_default(field) else MISSING
        for field in dataclasses.fields(schema)
        if field.name != "command" and (has_default(field) or field.type is str)
    }
