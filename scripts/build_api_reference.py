"""Generate docs/api.md from the signatures and docstrings of the public API.

python scripts/build_api_reference.py
"""

import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from annotationlib import Format

import psd_torch
from psd_torch.detection.decoder import Event
from psd_torch.inference.loaded import LoadedModel
from psd_torch.model.attribution import Attribution
from psd_torch.model.detector import EventStream
from psd_torch.model.features import Features
from psd_torch.model.stream import Stream, Update
from psd_torch.tasks.base import Prediction

OUTPUT_PATH = Path(__file__).resolve().parents[1] / "docs" / "api.md"
# Users receive instances of these classes, and do not construct them.
RETURNED_CLASSES = (LoadedModel, Stream, EventStream)
RESULT_CLASSES = (Attribution, Event, Features, Prediction, Update)
MAX_SIGNATURE_WIDTH = 80
SECTION_HEADING = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Examples?):\n", re.MULTILINE)
INTRODUCTION = """\
# API reference

`python scripts/build_api_reference.py` generates this page from the docstrings.
[Python](python.md) is the guide."""


def format_code(code: str, language: str = "python") -> str:
    return f"```{language}\n{code}\n```"


def format_link(entry: Any) -> str:
    return f"[`{entry.__name__}`](#{entry.__name__.lower()})"


def format_signature(name: str, function: Callable[..., Any]) -> str:
    """Return a code block with the signature, without `self`, and annotations as in the source."""
    signature = inspect.signature(function, annotation_format=Format.STRING)
    parameters = [value for key, value in signature.parameters.items() if key != "self"]
    signature = signature.replace(parameters=parameters)
    if function.__name__ == "__init__":
        signature = signature.replace(return_annotation=signature.empty)
    text = signature.format(max_width=MAX_SIGNATURE_WIDTH, quote_annotation_strings=False)
    return format_code(name + text)


def escape_markdown(text: str) -> str:
    """Escape `*` and `<` outside code spans, since equations such as z* would become markup."""
    return re.sub(r"`[^`]*`|([*<])", lambda match: "\\" + match[1] if match[1] else match[0], text)


def format_docstring(docstring: str | None) -> Iterator[str]:
    """Convert a Google-style docstring to Markdown blocks."""
    description, *sections = SECTION_HEADING.split(inspect.cleandoc(docstring or ""))
    for paragraph in filter(None, description.strip().split("\n\n")):
        yield paragraph if paragraph.startswith("    ") else escape_markdown(paragraph)
    for heading, indented_body in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(indented_body).strip()
        yield f"**{heading}**"
        if heading.startswith("Example"):
            yield format_code(body, "pycon")
        elif heading in ("Returns", "Yields"):
            yield escape_markdown(body)
        else:
            items = escape_markdown(re.sub(r"\n +", " ", body))
            yield re.sub(r"^([\w, ]+):", r"- `\1`:", items, flags=re.MULTILINE)


def format_members(cls: type, documented_classes: list[type]) -> Iterator[str]:
    """Yield the public methods and properties that have a docstring.

    Of the inherited ones, only `forward` is listed. A base in `documented_classes` is linked.
    """
    members = dict(vars(cls))
    if (base := cls.__bases__[0]) in documented_classes:
        yield f"It also has the members of {format_link(base)}."
    elif hasattr(cls, "forward"):
        members.setdefault("forward", cls.forward)
    for name, member in members.items():
        is_method = inspect.isfunction(member)
        if name.startswith("_") or not (is_method or isinstance(member, property)):
            continue
        if member.__doc__ or name == "forward":
            yield f"### `{cls.__name__}.{name}`"
            if is_method:
                yield format_signature(name, member)
            yield from format_docstring(member.__doc__)


def build_reference() -> str:
    """Return the Markdown text of the reference."""
    exported = [getattr(psd_torch, name) for name in psd_torch.__all__]
    entries = sorted(
        dict.fromkeys([*exported, *RETURNED_CLASSES, *RESULT_CLASSES]),
        key=lambda entry: entry.__name__.lower(),
    )
    blocks = [INTRODUCTION, ",\n".join(map(format_link, entries))]
    for entry in entries:
        blocks.append(f"## `{entry.__name__}`")
        function = entry.__init__ if inspect.isclass(entry) else entry
        if entry in RESULT_CLASSES:  # their fields are documented by trailing comments
            fields = re.findall(r"^    (\w+: .*)", inspect.getsource(entry), re.MULTILINE)
            blocks.append(format_code("\n".join(fields)))
        elif entry in exported and inspect.isfunction(function):
            blocks.append(format_signature(f"psd_torch.{entry.__name__}", function))
        blocks += format_docstring(entry.__doc__)
        if inspect.isclass(entry):
            blocks += format_members(entry, entries)
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(build_reference(), encoding="utf-8")
