"""Tests of the manual's relative links, and of the generated API reference."""

import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

import psd_torch
from scripts import build_api_reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_prose(page):
    """Return the text of `page` without its fenced code blocks."""
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"(?m)^#+ (.*)", read_prose(page))
    counts = Counter(re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings)
    return {
        f"{anchor}-{index}" if index else anchor
        for anchor, count in counts.items()
        for index in range(count)
    }


def find_broken_links(page):
    """Return the relative links of `page` whose file or anchor does not exist."""
    broken_links = []
    for link in re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`]*`", "", read_prose(page))):
        url = urlsplit(link)
        if url.scheme:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        has_anchor = url.fragment and target.suffix == ".md"
        if not target.exists() or (has_anchor and url.fragment not in list_anchors(target)):
            broken_links.append(link)
    return broken_links


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    assert find_broken_links(page) == []


def test_link_check_reports_only_missing_files_and_anchors(tmp_path):
    (tmp_path / "other.md").write_text("# The paper's `fit`\n```bash\n# comment\n```\n# A\n# A\n")
    valid = ["other.md", "other.md#the-papers-fit", "other.md#a-1", "#top", "https://example.org/a"]
    broken = ["missing.md", "other.md#comment", "other.md#a-2", "#missing"]
    page = tmp_path / "page.md"
    page.write_text("# Top\n`x[0](y)`\n" + "\n".join(f"[`a`]({link})" for link in valid + broken))
    assert find_broken_links(page) == broken


def test_api_reference_is_up_to_date():
    actual = build_api_reference.OUTPUT_PATH.read_text(encoding="utf-8")
    is_up_to_date = actual == build_api_reference.build_reference()
    assert is_up_to_date, "docs/api.md is outdated; run python scripts/build_api_reference.py"


def test_api_reference_covers_exported_names_and_model_methods():
    headings = re.findall(r"(?m)^#+ `(.*)`", build_api_reference.build_reference())
    methods = ["LoadedModel.predict", "Model.extract", "Stream.push", "EventStream.finish"]
    assert {*psd_torch.__all__, *methods} <= set(headings)
