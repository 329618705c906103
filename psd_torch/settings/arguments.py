"""Escaping of command-line arguments for Hydra's override grammar."""

import os
import urllib.parse
from collections.abc import Sequence
from pathlib import Path

from omegaconf import OmegaConf

from psd_torch.runtime.targets import TARGET_KEY
from psd_torch.settings.data import ColumnSettings

PATH_KEYS = (
    "data.root",
    "data.unlabeled",
    "data.reviewed",
    "data.audio_dir",
    "cache.dir",
    "model",
    "input",
    "query",
    "index",
    "resume",
)
VERBATIM_KEYS = (
    "data.url",
    "data.encoding",
    "data.background",
    *(f"data.columns.{role}" for role in vars(ColumnSettings())),
)
# Keys under these prefixes are validated later: by Lightning, or against the model's head type.
OPEN_GROUP_PREFIXES = ("trainer.", "classifier.")
TEXT_RESOLVER = "psd_torch.text"

# conf/ is next to the package in a checkout, and inside it in a wheel.
_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
CONFIG_DIR = (
    _PACKAGE_DIRECTORY / "conf"
    if (_PACKAGE_DIRECTORY / "conf").is_dir()
    else _PACKAGE_DIRECTORY.parent / "conf"
)


def register_resolvers() -> None:
    OmegaConf.register_new_resolver(TEXT_RESOLVER, _decode_literal, replace=True)


def _decode_literal(encoded: str) -> str:
    return urllib.parse.unquote(encoded[1:], errors="surrogateescape")


def _encode_literal(text: str) -> str:
    """Encode `text` as an interpolation, which neither Hydra's grammar nor YAML alters."""
    encoded = urllib.parse.quote(text, errors="surrogateescape").replace("~", "%7E")
    return f"${{{TEXT_RESOLVER}:_{encoded}}}"


def escape_overrides(arguments: Sequence[str]) -> list[str]:
    """Escape path and name values, and prefix with `++` the keys that no schema lists.

    Those are `trainer.*`, `classifier.*`, and the keys beside a `_target_`.
    """
    keys = [argument.partition("=")[0].lstrip("+") for argument in arguments]
    target_prefixes = [
        key.removesuffix(TARGET_KEY) for key in keys if key.endswith(f".{TARGET_KEY}")
    ]
    open_prefixes = (*OPEN_GROUP_PREFIXES, *target_prefixes)
    if "model" in keys and "model=null" not in arguments:  # its branches are not in the config
        open_prefixes += ("branches.",)
    is_sweep = "-m" in arguments or "--multirun" in arguments
    escaped = []
    for argument in arguments:
        name, equals, value = argument.partition("=")
        key = name.lstrip("+")
        if equals and key.startswith(open_prefixes):
            name = f"++{key}"
        elif equals and key in (*PATH_KEYS, *VERBATIM_KEYS, "output_dir"):
            exists = os.path.exists(os.path.expanduser(value))
            if not exists and len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
                value = _encode_literal(value[1:-1])  # quoted as in Hydra's documentation
            elif value == "null" or (key == "resume" and value.lower() in ("true", "false")):
                pass
            elif exists or "${" not in value:
                is_swept = is_sweep and not exists and key != "output_dir"
                value = ",".join(map(_encode_literal, value.split(",") if is_swept else [value]))
        escaped.append(name + equals + value)
    return escaped
