"""The HTML report."""

import html
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import solo
from solo.reports import charts
from tests.support import make_folders, tiny

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=document.title='hacked'>\"'&{{7*7}}"
ON = {"report": {"enabled": True}, "precision": "32-true"}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def values(self, attribute):
        return [attrs[attribute] for _, attrs in self.tags if attribute in attrs]


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    """Two runs in which every name that a user chooses holds markup."""
    root = make_folders(tmp_path_factory.mktemp("hostile"), 70, classes=("a", MARKUP, "<script>"))
    for path in list(root.glob("train/*/*.png")):
        path.rename(path.with_name(f"{MARKUP}{path.name}"))
    (root / "train/a" / f"{MARKUP}.png").write_bytes(b"damaged")
    config = tiny(root, "dino", "vit", name=MARKUP, knn_eval={"enabled": True}, **ON)
    return [solo.pretrain(config, [f"seed={n}", f"run_dir={root / MARKUP}{n}"]) for n in (1, 2)]


def test_a_run_ends_with_a_whole_page(hostile):
    page, summary = (
        Page(hostile[0] / "report.html"),
        json.loads((hostile[0] / "summary.json").read_text()),
    )
    assert page.values("id") == ["verdict", "views", "neighbours", "map", "patches", "config"]
    before, after = summary["initial_val_knn_acc1"], summary["val_knn_acc1"]
    assert f"from {before:.1f}% to {after:.1f}%" in page.text
    assert "attention" in page.text and "warnings" in " ".join(page.values("class"))
    assert page.text.index("Next:") < page.text.index("View matching")


def test_names_stay_text_and_nothing_is_fetched(hostile):
    for page in map(Page, (hostile[0] / "report.html", solo.report(hostile))):
        assert MARKUP in page.text and "Next:" in page.text
        assert str(hostile[0].parents[1]) not in page.text + str(page.tags)
        assert not (page.values("onerror") or page.values("href"))
        assert all(source.startswith("data:image/") for source in page.values("src"))
        assert "script" not in {tag for tag, _ in page.tags}


def test_a_comparison_overlays_runs_and_shows_what_differs(hostile):
    text = solo.report(hostile, "both.html").read_text()
    assert text.partition("</figure>")[0].count("<polyline") == 2
    assert re.findall(r"<th><code>(.*?)</code>", text) == ["seed"]


def test_pages_of_probes_hold_no_absolute_path(hostile, images):
    train, val = (str(images / split) for split in ("train", "val"))
    data = {"train_path": train, "val_path": val, "num_workers": 0}
    keys = {"pretrained_feature_extractor": str(hostile[0]), "data": data, "max_steps": 2}
    linear = solo.linear(keys | {"optimizer": {"global_batch_size": 8}} | ON)
    solo.evaluate(hostile, train, val, "all", out="out", workers=0)
    for page in map(Page, (linear / "report.html", "out/report.html")):
        assert "Next:" in page.text
        assert str(hostile[0].parents[1]) not in page.text + str(page.tags)


PROBE = """<script>onload = () => { document.body.textContent = JSON.stringify({
  title: document.title,
  images: document.images.length,
  broken: [...document.images].filter(image => !image.naturalWidth).length,
  overflow: document.documentElement.scrollWidth - innerWidth,
  lines: [...document.querySelectorAll("polyline")].filter(l => l.getBBox().width > 9).length,
}) }</script>"""


@pytest.mark.parametrize("width", [500, 1300])
def test_in_a_browser(hostile, tmp_path, width):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("needs Chromium")
    # Without the page's own ban on scripts, so that the escaping alone is what is tested.
    text = re.sub(r"<meta http-equiv.*", "", (hostile[0] / "report.html").read_text())
    (tmp_path / "page.html").write_text(text + PROBE)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags.split()), f"--window-size={width},900"]
    command += [f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "page.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    found = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.S)[1]))
    assert (found["title"], found["broken"]) == (MARKUP, 0)
    assert found["images"] > 150 and found["lines"] > 5 and found["overflow"] <= 0


def test_without_labels_it_still_judges(images):
    run = solo.pretrain(tiny(images, data={"no_labels": True, "val_path": None}, **ON))
    assert re.search(r"their originals \w+ from [\d.]+% to", Page(run / "report.html").text)


def test_the_network_before_training_is_the_one_that_the_run_began_with(images):
    run = solo.pretrain(tiny(images, "simclr", "vit", optimizer={"lr": 0}, **ON))
    pairs = re.findall(r"([\d.]+) → ([\d.]+)%", Page(run / "report.html").text)
    assert len(pairs) == 2 and all(before == after for before, after in pairs)


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({"initial_val_knn_acc1": -5}, "It learned"),
        ({"initial_val_knn_acc1": 105, "val_images": 5000, "val_knn_change": None}, "It got worse"),
        ({"initial_val_knn_acc1": 95}, "Too close to call"),  # on 11 images
        (
            {"initial_val_knn_acc1": -5, "warnings": ["The features have collapsed"]},
            "did not learn",
        ),
        (None, "has not finished"),
    ],
)
def test_the_verdict(hostile, changes, verdict):
    from solo.reports.run import Run

    summary = shutil.copytree(hostile[0], Path("run")) / "summary.json"
    summary.write_text(json.dumps(json.loads(summary.read_text()) | (changes or {})))
    if changes is None:
        summary.unlink()
    assert verdict in Run.read(Path("run")).verdict.text


def test_without_its_images_a_report_keeps_its_pictures_and_runs_no_import(tmp_path, monkeypatch):
    monkeypatch.setenv("TEAM", "hunter2")
    config = tiny(make_folders(tmp_path / "images", 40), wandb={"entity": "${oc.env:TEAM}"}, **ON)
    run = solo.pretrain(config)
    shutil.rmtree("images")
    Path("trap.py").write_text("open('sprung', 'w')")
    (run / "config.yaml").write_text(
        (run / "config.yaml").read_text().replace("tests.extensions", "trap.py")
    )
    before = (run / "report.html").read_text()
    with pytest.raises(solo.DataError, match="it stays"):
        solo.report(run)
    assert (run / "report.html").read_text() == before and "hunter2" not in before
    assert "no pictures" in solo.report(run, "plain.html").read_text()
    assert not Path("sprung").exists()


def test_a_fault_in_the_report_does_not_fail_the_run(images, monkeypatch, caplog):
    monkeypatch.setattr("solo.reports.page.galleries", lambda _: 1 / 0)
    assert (solo.pretrain(tiny(images, max_steps=1, **ON)) / "summary.json").exists()
    assert "There is no report" in caplog.text


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1))
def test_any_curve_stays_inside_its_frame(values):
    chart = charts.chart("", "", {0: list(enumerate(values))})
    [line] = chart.lines
    assert all(chart.left - 0.1 <= x <= chart.right + 0.1 for x, _ in line.points)
    assert all(charts.TOP <= y <= charts.BOTTOM for _, y in line.points)
    labels = [text for _, text in chart.y_ticks]
    assert len(set(labels)) == len(labels)
    assert charts.SIGN_WIDTH * max(map(len, labels)) <= chart.left - 6
    assert all(x + charts.SIGN_WIDTH * len(text) / 2 <= charts.WIDTH for x, text in chart.x_ticks)
    assert 1 <= len(chart.y_ticks) <= 6
