"""The manual is current and keeps its form, and its commands and programs run."""

import contextlib
import functools
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

import solo
from scripts.manual.blocks import split
from scripts.manual.generated import NOTEBOOKS, generated_files
from scripts.manual.notebooks import SETUP
from solo.cli import main
from solo.runs.experiment import INCIDENTAL
from solo.sweeps.definition import load_sweep
from solo.train.loop.user_callbacks import configured_classes
from tests.manual import SHORT, blocks, follow, make_stand_ins, tiny_hub
from tests.support import ROOT, tiny

DOCS = ROOT / "docs"
START = ["index", "install", "tutorial", "research", "from-solo-learn"]
GUIDES = sorted(path.stem for path in DOCS.glob("*.md") if path.stem not in START)
PAGES = [
    *sorted(ROOT.glob("*.md")),
    *sorted(DOCS.glob("*.md")),
    *sorted(DOCS.glob("reference/*.md")),
]
each_page = pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(ROOT)))


@pytest.fixture(autouse=True)
def _forget_what_a_page_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    for name in ("simdino", "uniformity", "my_method", "my_nets"):
        solo.methods.METHODS.pop(name, None)
        sys.modules.pop(name, None)


def prose(path):
    return re.sub(r"```.*?```", "", path.read_text(), flags=re.S)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def broken_links(text, page):
    return [
        f"{file}#{anchor}"
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text)
        if not (target := page.parent / file if file else page).exists()
        or (anchor and anchor not in anchors(target))
    ]


def test_the_reference_and_the_notebooks_are_current():
    for path, text in generated_files().items():
        is_current = path.read_text() == text  # pytest's diff of such long texts takes minutes
        assert is_current, f"{path.name} is out of date: run `make reference`"
        assert not re.search(r" at 0x[0-9a-f]+", text)


def test_the_keys_that_may_change_at_a_resume_are_listed():
    assert [key for key in INCIDENTAL if f"`{key}`" not in (DOCS / "resuming.md").read_text()] == []


@pytest.mark.parametrize("page", ["keys.md", "methods.md", "commands.md"])
def test_every_key_and_flag_has_a_meaning(page):
    rows = re.findall(r"^\| `.*", (DOCS / "reference" / page).read_text(), re.M)
    assert len(rows) > 100
    assert [row for row in rows if re.search(r"\|\s*\|$", row)] == []


@each_page
def test_links_lead_somewhere(path):
    assert broken_links(prose(path), path) == []


def test_the_pages_that_messages_recipes_and_scripts_name_exist():
    files = [*ROOT.glob("solo/**/*.py"), *ROOT.glob("configs/**/*.yaml"), *ROOT.glob("scripts/*.*")]
    named = {
        name for file in files for name in re.findall(r"docs/[\w/-]+\.md[#\w-]*", file.read_text())
    }
    assert len(named) > 5
    assert broken_links(" ".join(f"[]({name})" for name in named), ROOT / "README.md") == []


@each_page
def test_tables_have_one_heading_and_whole_rows(path):
    for table in re.findall(r"(?:^\|.*\n)+", path.read_text(), re.M):
        rows = table.splitlines()
        assert [n for n, row in enumerate(rows) if row.startswith("| ---")] == [1], rows[0]
        assert len({len(re.findall(r"(?<!\\)\|", row)) for row in rows}) == 1, rows[0]


def test_every_guide_opens_with_a_command():
    opening = re.compile(r"# .*\n\n```(bash|sh|python)\n")
    assert [name for name in GUIDES if not opening.match((DOCS / f"{name}.md").read_text())] == []


def test_start_and_the_guides_stay_short():
    assert sum(len(path.read_text().split()) for path in DOCS.glob("*.md")) <= 25_000


def test_the_note_on_gpus_stands_once_besides_the_readme():
    note = re.compile(r"\b(no|not|nothing|never)\b[^.|]{0,40}\brun on (a|any) (real )?GPU", re.I)
    found = [path.name for path in PAGES for _ in note.finditer(" ".join(prose(path).split()))]
    assert found == ["README.md", "results.md"]


def resolves(name):
    """Each module is first taken off its package, where an earlier import may have left it."""
    value = solo
    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(AttributeError):
        for part in name.split(".")[1:]:
            if inspect.ismodule(getattr(value, "__dict__", {}).get(part)):
                patch.delitem(vars(value), part)
            value = getattr(value, part)
        return True
    return False


def test_every_dotted_name_resolves_after_a_bare_import():
    dotted = re.compile(r"(?<![\w./-])solo(?:\.\w+)+")
    names = {name for path in PAGES for name in dotted.findall(path.read_text())}
    names -= {"solo.args", "solo.tools"}  # the manual says that these are gone
    assert "solo.optim.Muon" in names
    assert [name for name in sorted(names) if not resolves(name)] == []
    assert not resolves("solo.absent") and not resolves("solo.nn.absent")


def test_the_help_and_the_configs_names_need_no_torch():
    program = """
import atexit, sys, solo
atexit.register(lambda: print("torch" in sys.modules))
solo.config.fields.Positive, solo.schedules.cosine
solo.cli.main(["--help"])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT)
    assert (done.returncode, done.stdout.split()[-1]) == (0, "False"), done.stderr


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebooks_cells_are_its_pages_blocks(name):
    page = (DOCS / f"{name}.md").read_text()
    path = DOCS / "notebooks" / f"{name}.ipynb"
    assert f"](notebooks/{name}.ipynb)" in page
    cells = json.loads(path.read_text())["cells"]
    setup, *code = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    assert setup == SETUP
    steps = [block for block in split(page) if block.language not in ("markdown", "text", "sh")]
    for cell, block in zip(code, steps, strict=True):
        magic = {"bash": "%%bash -e\n", "python": ""}.get(block.language)
        magic = f"%%writefile {block.file}\n" if block.file else magic
        assert cell == magic + block.text.strip("\n")
    text = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    assert "](../" in text and broken_links(text, path) == []


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in START[2:])])
def test_the_readme_and_the_tutorials_hold_no_block_that_is_not_run(page):
    for block in split((ROOT / page).read_text()):
        assert block.file or block.language in ("markdown", "text", "bash", "python"), block.text


@pytest.mark.slow
def test_the_tutorial(monkeypatch):
    tiny_hub(monkeypatch)
    fewer = {"range(684)": "range(78)", "< 504": "< 60", "< 384": "< 24"}
    label = follow("docs/tutorial.md", fewer)["label"]
    assert Path("predictions.csv").read_text().splitlines()[1].split(",")[1] == label


@pytest.mark.matrix
def test_the_tutorial_for_researchers():
    shorter = {"batch_size: 64": "batch_size: 8", "max_steps: 100": "max_steps: 4", ": 50": ": 2"}
    shorter |= {'250), ("val", 100)': '10), ("val", 4)', "(50, 100)": "(2, 4)"}
    shorter |= {'": 25': '": 2', "n + 25": "n + 2"}
    follow("docs/research.md", shorter, overrides=[])
    assert "simdino" in Path("compared/table.tex").read_text()
    assert "<svg" in Path("compared/curves/val_knn_acc1.svg").read_text()
    assert "cooled at 6" in Path("final/table.tex").read_text()


@pytest.mark.matrix
def test_the_tutorial_on_moving_from_solo_learn():
    follow("docs/from-solo-learn.md", overrides=[])


# Their programs are whole. Those of the other guides are fragments, or have a test of their own.
WITH_PROGRAMS = ("docs/augmentation.md", "docs/images.md", "docs/linear.md", "docs/models.md")
WITH_COMMANDS = [
    page
    for page in ["README.md", "docs/index.md", *(f"docs/{name}.md" for name in GUIDES)]
    if "bash" in dict(blocks(page)) and page != "docs/forking.md"
]


@pytest.mark.matrix
@pytest.mark.parametrize("page", [*WITH_COMMANDS, "docs/reference/methods.md"])
def test_commands(page, images, monkeypatch, request):
    tiny_hub(monkeypatch, cnn=page == "docs/models.md")
    places = make_stand_ins(page, images, request)
    monkeypatch.setattr(solo, "pretrain", functools.partial(solo.pretrain, overrides=SHORT))
    follow(page, places, programs=page in (*WITH_PROGRAMS, "README.md"))


@pytest.mark.matrix
def test_the_page_on_forks(images):
    Path("small.yaml").write_text(yaml.safe_dump(tiny(images, max_steps=10)))
    shorter = {"quickstart": "small.yaml", "step-100": "step-2", "step-150": "step-4"}
    shorter |= {"step-200": "step-4", "=50": "=2", "125": "4", "225": "6", ": 25": ": 2"}
    follow("docs/forking.md", shorter, overrides=[])
    assert main(["sweep", "cooldowns.yaml", "--out", "cooled"]) == 0


def test_yaml_examples_load():
    config, callbacks, sweep, *_ = (
        code
        for page in ("docs/config.md", "docs/sweeps.md")
        for language, code in blocks(page)
        if language == "yaml"
    )
    assert len(configured_classes(solo.load_config(yaml.safe_load(callbacks)))) == 2
    Path("c.yaml").write_text(config)
    Path("s.yaml").write_text(sweep)
    assert solo.load_config("c.yaml").method == "dino" and len(load_sweep("s.yaml").points) == 8
    assert (
        solo.load_config(yaml.safe_load(dict(blocks("docs/augmentation.md"))["yaml"])).num_views
        == 2
    )


@pytest.mark.matrix
@pytest.mark.filterwarnings("ignore")
def test_the_python_page():
    first, trainer, loop, with_callbacks = (code for _, code in blocks("docs/python.md"))
    scope = {}
    exec(
        first.replace('"method=byol"', '"method=byol", "max_steps=2", "knn_eval.enabled=false"'),
        scope,
    )
    batches = [next(solo.data.pretrain_batches(scope["cfg"]))]
    scope |= {"train_loader": torch.utils.data.DataLoader(batches, None), "val_loader": None}
    exec(trainer.replace("=100", "=2"), scope | {"images": batches[0].views[0]})
    exec(loop, scope := scope | {"model": solo.methods.BYOL(scope["cfg"])})
    assert scope["model"].step == 46
    exec(with_callbacks.replace("(cfg,", '(cfg, ["run_dir=with_callbacks"],'), scope)
    assert list(Path("logs").rglob("metrics.csv"))
