"""Pages, figures and tables hold no absolute path."""

import html

import pytest

from solo.reports.figures import Series, line_chart
from solo.reports.paths import shortener
from solo.reports.rendering import write_page
from solo.reports.tables import Column, Table


def short(*texts):
    return list(map(shortener(texts), texts))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("train_path: /lustre/ann/set/train", "train_path: .../set/train"),
        ("['/home/ann/a', '/Users/bob/b']", "['.../a', '.../b']"),
        ("in ~/photos (/data), as s3://ann/x/y/z.", "in .../photos (.../data), as .../y/z."),
        ("/x/hub/models--timm--resnet18/snapshots/49ab: so", ".../timm/resnet18: so"),
        ("weights=/root/.cache/solo/49ab/w.pth", "weights=.../w.pth"),
        (r"C:\Users\ann\cats", ".../cats"),
    ],
)
def test_a_path_is_shortened(text, expected):
    assert short(text) == [expected]


@pytest.mark.parametrize(
    "text", ["1/2 and/or N/A", "a / b", "/m/01g317", "images /s", "</b>", "runs/a/b/c", "${a}/b/c"]
)
def test_other_text_stays(text):
    assert short(text) == [text]


def test_different_paths_stay_different():
    assert short("/mnt/a/x/run", "/mnt/b/x/run") == [".../a/x/run", ".../b/x/run"]
    assert short("/home/ann/run", "/home/bob/run") == [".../run", ".../run (2)"]


def test_a_folder_may_have_spaces(tmp_path):
    (folder := tmp_path / "Ann Lee" / "my photos" / "cats").mkdir(parents=True)
    assert short(f"{folder}/1.png is 1/2 of it") == [".../cats/1.png is 1/2 of it"]


def test_every_kind_of_output_is_shortened(tmp_path):
    path = "/home/ann/runs/<b>"
    content = {"headline": path, "next_step": f"`{path}`", "figures": {path: 1}, "galleries": []}
    write_page(tmp_path / "page.html", "curation.html", title=path, **content)
    for name in ("table.md", "table.tex"):
        Table([Column(path)], [[path]], [path]).write(tmp_path / name)
    texts = [file.read_text() for file in tmp_path.glob("*a*e.*")]
    texts.append(line_chart([Series(path, [(0, 1)])], path, path, path))
    assert len(texts) == 4 and not any("/ann" in text for text in texts)
    assert all(".../runs/" in html.unescape(text) for text in texts)
