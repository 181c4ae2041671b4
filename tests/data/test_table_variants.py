"""Tables as people, spreadsheets and other systems save them."""

import math
import unicodedata
from pathlib import Path

import pytest

import solo
from solo.data.infer.cells import number
from solo.data.sources.splits import split_names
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
