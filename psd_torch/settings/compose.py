"""Conversion of Hydra configs to typed settings, and of Hydra errors to one-line messages."""

import contextlib
import difflib
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf
from omegaconf.basecontainer import BaseContainer
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from psd_torch.runtime.checks import InputError, require
from psd_torch.runtime.overrides import create_lock
from psd_torch.runtime.paths import make_absolute
from psd_torch.settings.arguments import CONFIG_DIR, PATH_KEYS, escape_overrides, register_resolvers
from psd_torch.settings.commands import SCHEMA_BY_COMMAND, CommandSettings, RunSettings
from psd_torch.settings.detection import STDIN_PATH
from psd_torch.settings.header import is_bundled_model_name
from psd_torch.settings.parse import flatten_settings, parse_settings
from psd_torch.settings.schemas import register_schemas
from psd_torch.settings.stored_model import parse_with_stored_model

HYDRA_ERRORS = (HydraException, OmegaConfBaseException)

_hydra_lock = create_lock()


def get_override_names(overrides: Sequence[str]) -> list[str]:
    return [override.partition("=")[0].lstrip("+~") for override in overrides]


def _is_reserved_name(key: str, value: Any) -> bool:
    """Return whether `value` denotes a bundled model or standard input instead of a path."""
    return (key == "model" and is_bundled_model_name(value)) or (key, value) == (
        "input",
        STDIN_PATH,
    )


def resolve_config(config: DictConfig) -> dict[str, Any]:
    """Resolve `config` to a nested dictionary in which every path is absolute."""
    try:
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise InputError(f"{error.full_key}= is required") from None
    except OmegaConfBaseException as error:
        raise InputError(_get_first_line(error)) from None
    for key in (*PATH_KEYS, "output_dir"):
        group, _, name = key.rpartition(".")
        section = values.get(group, {}) if group else values
        require(isinstance(section, dict), f"{group} is a group of settings, such as {key}")
        value = section.get(name)
        require(value != "", f"{key}= is empty")
        if isinstance(value, str) and not _is_reserved_name(key, value):
            section[name] = str(make_absolute(value))
    require(values["output_dir"], "output_dir= must be a directory path")
    return values


def parse_command_settings(
    command: str, values: dict[str, Any], override_keys: Sequence[str]
) -> CommandSettings:
    """Validate `values` and build the settings dataclass of `command`.

    If `values` names a `model`, that model's stored settings replace the defaults.

    Args:
        override_keys: the keys that the user overrode.
    """
    schema = SCHEMA_BY_COMMAND[command]
    if not (issubclass(schema, RunSettings) and isinstance(values.get("model"), str)):
        return parse_settings(schema, values)
    return parse_with_stored_model(schema, values, override_keys)


def check_paths_exist(values: dict[str, Any]) -> None:
    """Raise `InputError` if an input path does not exist, before torch is imported."""
    flat_values = dict(flatten_settings(values))
    for key in (
        "data.root",
        "data.unlabeled",
        "data.reviewed",
        "data.audio_dir",
        "model",
        "input",
        "query",
    ):
        path = flat_values.get(key)
        is_stdin = (key, path) == ("input", STDIN_PATH)
        require(not is_stdin or "annotations" in values, "only psd-detect accepts input=- (stdin)")
        if _is_reserved_name(key, path):
            continue
        require(path is None or os.path.exists(str(path)), f"{key}: {path} does not exist")


@contextlib.contextmanager
def _isolate_hydra() -> Iterator[None]:
    """Restore the process-wide state of Hydra and OmegaConf, which the caller may use."""
    instances, resolvers = Singleton._instances, BaseContainer._resolvers
    with _hydra_lock:
        # Hydra creates these anew, and changes the others only through `register_schemas`.
        private: tuple[type, ...] = (GlobalHydra, JobRuntime, VersionBase)
        previous = {key: instances.pop(key) for key in private if key in instances}
        BaseContainer._resolvers = dict(resolvers)
        try:
            yield
        finally:
            BaseContainer._resolvers = resolvers
            for key in private:
                instances.pop(key, None)
            instances.update(previous)


def _compose_config(command: str, overrides: Sequence[str]) -> DictConfig:
    with register_schemas(), initialize_config_dir(str(CONFIG_DIR), version_base="1.3"):
        return compose(command, escape_overrides(overrides))


def compose_settings(command: str, overrides: Sequence[str] = ()) -> Any:
    """Return the settings dataclass that `psd-<command>` would build from `overrides`."""
    try:
        with _isolate_hydra():
            register_resolvers()
            values = resolve_config(_compose_config(command, overrides))
    except HYDRA_ERRORS as error:
        raise convert_hydra_error(error, command) from None
    return parse_command_settings(command, values, get_override_names(overrides))


def convert_hydra_error(error: Exception, command: str) -> InputError:
    """Convert a Hydra or OmegaConf error to an `InputError` with a one-line message."""
    message = str(error)
    if isinstance(error, OverrideParseException):
        return InputError(f"cannot parse {error.override!r}: expected name=value")
    if isinstance(error, MissingConfigException) and error.options:
        group, _, choice = str(error.missing_cfg_file).rpartition("/")
        return InputError(f"{group} must be one of {', '.join(error.options)}, not {choice!r}")
    if unknown := re.match(r"Could not override '([^']+)'", message):
        with _isolate_hydra():
            defaults: Any = OmegaConf.to_container(_compose_config(command, ()))
        names = [name for name, _ in flatten_settings(defaults) if name != unknown[1]] + list(
            defaults
        )
        suffix_matches = [name for name in names if name.endswith(f".{unknown[1]}")]
        suggestions = suffix_matches or difflib.get_close_matches(unknown[1], names, n=1)
        hint = f"did you mean {suggestions[0]}?" if suggestions else "--cfg job lists them"
        return InputError(f"{unknown[1]} is not a setting of this run; {hint}")
    if message.startswith("Ambiguous value"):
        return InputError(f"{_get_first_line(error)}: add -m to sweep, or write a list as [a,b]")
    return InputError(_get_first_line(error))


def _get_first_line(error: Exception) -> str:
    return str(error).strip().splitlines()[0]
