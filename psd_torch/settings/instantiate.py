"""Build the loggers, callbacks and optimizers that settings name by `_target_`."""

from collections.abc import Mapping
from typing import Any

from psd_torch.runtime.checks import SettingError, require_setting
from psd_torch.runtime.targets import TARGET_KEY


def instantiate[Base](name: str, config: Any, base_class: type[Base], *arguments: Any) -> Base:
    """Build the object that the setting `name` describes, with Hydra's `instantiate`."""
    import hydra  # loading a model imports the settings, but not Hydra

    has_target = isinstance(config, Mapping) and TARGET_KEY in config
    require_setting(has_target, name, f"needs a {TARGET_KEY}, but is {config}")
    try:
        factory = hydra.utils.instantiate(dict(config), _partial_=True, _convert_="all")
        result = factory(*arguments)
    except Exception as error:  # the user's constructor may raise anything
        cause = " ".join(str(error.__cause__ or error).split())
        raise SettingError(name, f"{config[TARGET_KEY]} cannot be built: {cause}") from None
    require_setting(
        isinstance(result, base_class),
        name,
        f"must be a {base_class.__name__}, which {config[TARGET_KEY]} is not",
    )
    return result


def instantiate_all[Base](name: str, configs: Any, base_class: type[Base]) -> list[Base]:
    """Build none, one, a list or a mapping of objects. A null entry is skipped."""
    if isinstance(configs, Mapping):
        is_mapping = all(isinstance(value, Mapping | None) for value in configs.values())
        configs = configs.values() if is_mapping else [configs]
    return [instantiate(name, config, base_class) for config in configs or () if config]
