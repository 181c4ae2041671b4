"""The manual names what exists, and all of it."""

import dataclasses
import re

import pytest

from solo.config.convert import _paths, keys_of
from solo.config.experiment import INCIDENTAL
from solo.config.registry import declaration
from solo.config.schema import Config, View
from tests.support import ALL_METHODS, ROOT


def page(name):
    return (ROOT / "docs" / name).read_text()


def test_every_key_is_in_the_reference():
    keys = [
        key for key in _paths(Config) if not any(k.startswith(f"{key}.") for k in _paths(Config))
    ]
    text = page("config.md")
    assert [key for key in (*keys, *keys_of(View)) if f"`{key}`" not in text] == []
    assert [key for key in INCIDENTAL if f"`{key}`" not in page("resuming.md")] == []


@pytest.mark.parametrize("method", ALL_METHODS)
def test_the_table_of_methods_is_current(method):
    [row] = re.findall(rf"^\| `{method}` \|.*", page("methods.md"), re.M)
    options = dataclasses.asdict(declaration(method).Config())
    assert row.endswith(f"| {', '.join(f'`{k}` {str(v).lower()}' for k, v in options.items())} |")


@pytest.mark.parametrize(
    "path", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(path):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
        text = (path.parent / file if file else path).read_text()
        headings = [
            re.sub(r"[^\w -]", "", h).lower().replace(" ", "-")
            for h in re.findall(r"^#+ (.*)", text, re.M)
        ]
        assert not anchor or anchor in headings
