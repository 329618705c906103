"""Conversion between settings dataclasses and the plain values of Hydra and JSON."""

import dataclasses
import difflib
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from psd_torch.runtime.checks import (
    SettingError,
    check_choice,
    prefix_setting_errors,
    require_setting,
)
from psd_torch.runtime.targets import TARGET_KEY

EXTRA_KEYS_FIELD = "others"  # the field that collects unknown keys
_SCALAR_DESCRIPTIONS = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    types.NoneType: "null",
}


def parse_settings[Settings](
    schema: type[Settings], values: Mapping[str, Any], complete: bool = False
) -> Settings:
    """Validate the keys and types of `values`, and build the dataclass `schema`.

    Args:
        schema: a dataclass. For a union of dataclasses, the `kind` key selects the member.
        values: nested plain values.
        complete: whether a missing value is an error even if its field has a default.
    """
    fields = {field.name: field for field in dataclasses.fields(schema)}  # type: ignore[arg-type]
    field_values: dict[str, Any] = {}
    unknown = {name: value for name, value in values.items() if name not in fields}
    if fields.pop(EXTRA_KEYS_FIELD, None):
        field_values[EXTRA_KEYS_FIELD] = unknown
    elif unknown:
        name = str(next(iter(unknown)))
        suggestions = difflib.get_close_matches(name, fields, n=1)
        hint = (
            f"did you mean {suggestions[0]}?"
            if suggestions
            else f"valid names: {', '.join(fields)}"
        )
        raise SettingError(name, f"is not a setting; {hint}")
    for name, field in fields.items():
        if name in values:
            field_values[name] = _parse_value(name, field.type, values[name], complete)
        else:
            require_setting(not complete and has_default(field), name, "is missing")
    return schema(**field_values)


def has_default(field: dataclasses.Field[Any]) -> bool:
    return not (field.default is field.default_factory is dataclasses.MISSING)


def to_plain(settings: Any) -> Any:
    """Convert `settings` to JSON values, defaults included. `parse_settings` is the inverse."""
    if dataclasses.is_dataclass(settings):
        values = {
            field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)
        }
        extra_values = values.pop(EXTRA_KEYS_FIELD, {})
        return to_plain(values | extra_values)
    if isinstance(settings, Mapping):
        return {name: to_plain(value) for name, value in settings.items()}
    if isinstance(settings, list | tuple):
        return [to_plain(value) for value in settings]
    return settings


def flatten_settings(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) for each leaf of the nested `values`."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten_settings(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def get_union_members(annotation: Any) -> tuple[Any, ...]:
    """Return the members of a union type, or a 1-tuple of any other type."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def _parse_value(name: str, annotation: Any, value: Any, complete: bool) -> Any:
    if annotation is Any:
        return value
    options = get_union_members(annotation)
    schemas: list[Any] = [option for option in options if dataclasses.is_dataclass(option)]
    if schemas and isinstance(value, Mapping):
        with prefix_setting_errors(name):
            if len(schemas) == 1:
                return parse_settings(schemas[0], value, complete)
            by_kind = {schema.kind: schema for schema in schemas}
            if TARGET_KEY in value and "custom" in by_kind:
                value = {**value, "kind": "custom"}
            check_choice(by_kind, kind=value.get("kind"))
            return parse_settings(by_kind[value["kind"]], value, complete)

    for option in options:
        origin, arguments = typing.get_origin(option), typing.get_args(option)
        if option is type(value) or (origin is Literal and value in arguments):
            return value
        if origin is tuple and isinstance(value, list | tuple):
            return tuple(_parse_value(name, arguments[0], item, complete) for item in value)
        if origin is dict and isinstance(value, Mapping):
            with prefix_setting_errors(name):
                return {
                    str(key): _parse_value(key, arguments[1], item, complete)
                    for key, item in value.items()
                }
    for target_type in (float, str):  # accept an int as a float, or as a name such as 2024
        if target_type in options and type(value) is int:
            return target_type(value)
    expected = " or ".join(dict.fromkeys(map(_describe_type, options)))
    raise SettingError(name, f"must be {expected}, not {value!r}")


def _describe_type(option: Any) -> str:
    if typing.get_origin(option) is Literal:
        return "one of " + ", ".join(map(str, typing.get_args(option)))
    if typing.get_origin(option) is tuple:
        return "a list such as [a,b]"
    return _SCALAR_DESCRIPTIONS.get(option, "a group of settings")
