"""Import the classes that settings name by `_target_`, and build a model's parts from them."""

import importlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from psd_torch.runtime.checks import InputError, SettingError, require_setting

TARGET_KEY = "_target_"


def find_targets(values: Any) -> Iterator[str]:
    """Yield the value of every `_target_` key in nested mappings and lists."""
    if isinstance(values, Mapping):
        if TARGET_KEY in values:
            yield str(values[TARGET_KEY])
        values = list(values.values())
    if isinstance(values, list | tuple):
        for value in values:
            yield from find_targets(value)


def check_trusted(source: object, values: Any, trusted_modules: Collection[str]) -> None:
    """Raise unless every `_target_` in `values` is in a trusted module or one of its submodules.

    Args:
        source: the file that `values` come from.
    """
    prefixes = tuple(f"{name}." for name in ("psd_torch", *trusted_modules))
    modules = {target.rpartition(".")[0] for target in find_targets(values)}
    if untrusted := sorted(name for name in modules if not f"{name}.".startswith(prefixes)):
        raise InputError(
            f"{source} needs code from outside psd_torch. If you trust that code, add "
            f"trusted_modules=[{','.join(untrusted)}]"
        )


def import_class[Base](config: Mapping[str, Any], base_class: type[Base]) -> type[Base]:
    """Return the subclass of `base_class` that `config` names as `module.Class`.

    Only `module` is imported, and only one attribute of it is read, so that a trusted module does
    not expose the modules that it imports.
    """
    target = str(config.get(TARGET_KEY))
    module_name, _, class_name = target.rpartition(".")
    is_valid = module_name and all(map(str.isidentifier, target.split(".")))
    require_setting(is_valid, TARGET_KEY, f"must have the form module.Class, not {target}")
    try:
        actual = getattr(importlib.import_module(module_name), class_name)
    except (ImportError, AttributeError) as error:
        raise SettingError(TARGET_KEY, f"{target} cannot be imported: {error}") from None
    require_setting(
        isinstance(actual, type) and issubclass(actual, base_class),
        TARGET_KEY,
        f"must be a subclass of {base_class.__name__}, which {target} is not",
    )
    return actual


def build_target[Base](config: Mapping[str, Any], base_class: type[Base], **arguments: Any) -> Base:
    """Call the class that `config` names, with its other keys and `arguments` as keywords."""
    target_class = import_class(config, base_class)
    keywords = {name: value for name, value in config.items() if name != TARGET_KEY}
    require_setting(
        not any(find_targets(keywords)),
        TARGET_KEY,
        "must not be nested in a part of a model; build the inner part in the constructor",
    )
    try:
        return target_class(**keywords | arguments)
    except TypeError as error:
        raise SettingError(TARGET_KEY, f"{config[TARGET_KEY]} cannot be built: {error}") from None
