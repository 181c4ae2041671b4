"""No name steers the terminal, and suggested commands run whatever a folder is called."""

import logging
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import solo
from solo import progress, terminal
from solo.cli import app, main, next_steps
from solo.errors import log

HOSTILE = "a\x1b]0;title\x07\x9b2J\r\u202e\udcff"
SPELLED = r"a\x1b]0;title\x07\x9b2J\r\u202e\udcff"


def test_results_warnings_errors_and_progress(images, capsys, caplog):
    folder = shutil.copytree(images / "val", HOSTILE)
    Path(folder, "ant", f"{HOSTILE}.png").write_text("damaged")
    assert main(["pack", folder, "--out", f"{HOSTILE}-pack"]) == 0
    assert main(["pack", f"{HOSTILE}-gone", "--out", "pack"]) == 2
    with pytest.raises(SystemExit):
        main(["list", "methods", HOSTILE])
    progress.note(HOSTILE)
    out, err = capsys.readouterr()
    assert f"Packed into {SPELLED}-pack" in out and f"{SPELLED}-pack/skipped" in caplog.text
    assert f"{SPELLED}-gone" in err and f"arguments: {SPELLED}" in err
    assert (out + err).replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "name", ["-r", "null", "None", "~", "[a]", "'a'", "${seed}", "???", "a\x1b"]
)
def test_suggested_commands_name_the_run_and_its_images(name, monkeypatch):
    folder = Path(name).absolute()
    (folder / "backbone").mkdir(parents=True)
    (folder / "backbone/config.json").write_text('{"architecture": "small_cnn"}')
    (folder / "summary.json").write_text('{"format_version": 1, "val_acc1": 50}')
    cfg = solo.load_config()
    cfg.data.train_path, cfg.data.label_column = "-images", "null"
    monkeypatch.setattr(next_steps, "_program", lambda: r"printf '%s\0'")
    text = terminal.escaped(next_steps.next_steps(cfg, folder))
    linear, embed, export = (
        app._parser().parse_args(words_of(line.strip()))
        for line in text.splitlines()
        if "printf" in line
    )
    asked = solo.load_config(None, linear.overrides)
    for model in (asked.backbone.weights, embed.model, export.model):
        assert Path(os.path.expanduser(model)).absolute() == folder
    assert (asked.data.train_path, asked.data.label_column) == ("-images", "null")
    assert embed.images == ["./-images"]


def words_of(line):
    printed = subprocess.run(["bash", "-c", line], capture_output=True, check=True).stdout
    return list(map(os.fsdecode, printed.split(b"\0")[:-1]))


def test_in_a_users_program_too(caplog):
    log.log(logging.WARNING, "100%% of %s", HOSTILE)
    assert caplog.messages == [f"100% of {SPELLED}"]
    assert str(solo.DataError(HOSTILE)) == SPELLED


def test_peoples_names_are_left_alone():
    text = "é 画像\u3000👩\u200d🔬 12.00\u202fPM\tمرحبا\n"
    assert terminal.escaped(text) == text


@settings(max_examples=15)
@given(st.lists(st.binary(max_size=6).filter(lambda word: b"\0" not in word), min_size=1))
def test_a_shell_reads_a_printed_command_as_its_words(words):
    line = terminal.command(["printf", r"%s\0", *map(os.fsdecode, words)])
    assert terminal.escaped(line) == line
    assert words_of(line) == list(map(os.fsdecode, words))
