"""The built site refuses broken links, needs no network, and finds keys, flags and names."""

import html
import os
import re
import shutil
import subprocess
import sys
from urllib.parse import quote

import pytest

from tests.support import ROOT

pytest.importorskip("material", reason="needs the extra `docs`")
pytestmark = pytest.mark.matrix


def build(out, *flags):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", out, *flags]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    done = build(folder)
    assert done.returncode == 0, done.stderr
    return folder


def test_a_broken_link_or_anchor_fails_the_build(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/index.md").write_text("# A\n\n[b](#no-anchor), [c](../no-file.py)\n")
    config = f"INHERIT: {ROOT}/mkdocs.yml\nnav: [index.md]\nhooks: [{ROOT}/scripts/manual/hooks.py]"
    (tmp_path / "mkdocs.yml").write_text(config)
    done = build(tmp_path / "site", "--config-file", tmp_path / "mkdocs.yml")
    assert done.returncode == 1
    assert re.search("WARNING.*#no-anchor", done.stderr) and re.search(
        "WARNING.*no-file", done.stderr
    )


def test_no_page_loads_anything_from_the_network(site):
    remote = re.compile(r"<(?:script|link|img|iframe)[^>]*(?:src|href)=\"(?:https?:)?//[^>]*")
    assert [tag for page in site.rglob("*.html") for tag in remote.findall(page.read_text())] == []


@pytest.mark.parametrize("query", ["data.train_path", "--good-label", "solo.optim.Muon"])
def test_the_search_finds_a_name_without_a_server(site, tmp_path, query):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("needs Chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom virtual-time-budget=20000"
    flags += " window-size=1300,900" + " no-sandbox" * (os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}"]
    command.append(f"{(site / 'index.html').as_uri()}?q={quote(query)}")
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    first = dom.split('class="md-search-result__item"')[1]
    title = re.search(r"<h2>(.*?)</h2>", first, re.S)[1]
    assert html.unescape(re.sub("<.*?>", "", title)) == query
