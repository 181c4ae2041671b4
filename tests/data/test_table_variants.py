"""Tables as people, spreadsheets and other systems save them."""

import math
import unicodedata
from pathlib import Path

import pytest

import solo
from solo.data.infer.cells import number
from solo.data.sources.options import DEFAULTS
from solo.data.sources.splits import split_names
from solo.evaluation.labelled import open_task
from tests.data.test_tables import pictures, read, table


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[
            (text, 1234.5)
            for text in ("1,234.5", "1.234,5", "1\xa0234,5", "1'234.5", "１２３４．５")
        ],
        ("-1,234,567", -1234567),
        ("1.234", 1.234),
        ("1,2,3", math.nan),
        ("1.2.840", math.nan),
    ],
)
def test_spellings_of_numbers(text, value):
    assert number(text) == pytest.approx(value, nan_ok=True)


@pytest.mark.parametrize(("on_disk", "listed"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_accents_match_in_either_spelling(on_disk, listed):
    names = pictures(unicodedata.normalize(on_disk, "café{n}.png"), range(2))
    source = read(table("t.csv", ["path"], [[unicodedata.normalize(listed, n)] for n in names]))
    assert source.stored(1) == Path(names[1]).read_bytes()


def test_a_row_of_units_does_not_hide_the_header():
    rows = [[name, "ab"[n % 2], n // 2] for n, name in enumerate(pictures("{n}.png", range(6)))]
    source = read(table("t.csv", ["path", "label", "age"], [["", "", "years"], *rows]))
    assert source.classes == ["a", "b"]


@pytest.mark.parametrize(("header", "splits"), [("fold", ["train", "test"]), ("label", [])])
def test_a_column_of_splits_is_known_by_its_values(header, splits):
    rows = zip(pictures("{n}.png", range(6)), ["train", "train", "test"] * 2, strict=True)
    assert split_names(read(table("t.csv", ["path", header], rows))) == splits


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
def test_an_empty_table_says_so(name):
    Path(name).touch()
    with pytest.raises(solo.DataError, match="is empty"):
        read(name)


def test_a_row_of_totals_is_no_image():
    pictures("{n}.png", range(3))
    with pytest.raises(solo.DataError, match="line 5: 'Total'"):
        read(table("t.csv", ["id", "price"], [(0, 1.1), (1, 2.2), (2, 3.3), ("Total", 6.6)]))


def test_flags_as_numpy_saves_them():
    rows = [(name, f"{n:.18e}", f"{1:.18e}") for n, name in enumerate(pictures("{n}.png", [0, 1]))]
    assert read(table("t.csv", ["path", "a", "b"], rows)).targets.values.tolist() == [
        [0, 1],
        [1, 1],
    ]


def test_validation_labels_in_another_case_are_refused():
    table("a.csv", ["path", "label"], zip(pictures("{n}.png", [0, 1]), ["cat", "dog"], strict=True))
    table("b.csv", ["path", "label"], zip(pictures("{n}.png", [2, 3]), ["Cat", "dog"], strict=True))
    with pytest.raises(solo.DataError, match="'Cat', and --train 'cat'"):
        open_task("a.csv", "b.csv", None, DEFAULTS, [])
