"""Every file of the manual that follows from the code or from another page."""

from pathlib import Path

from .command_line import commands_page
from .config_keys import keys_page
from .method_tables import methods_page
from .notebooks import notebook
from .python_api import python_page

DOCS = Path(__file__).parents[2] / "docs"
NOTEBOOKS = ("tutorial", "research")


def generated_files() -> dict[Path, str]:
    """What each file should hold."""
    reference = DOCS / "reference"
    files = {
        reference / "commands.md": commands_page(),
        reference / "python.md": python_page(),
        reference / "keys.md": keys_page(),
        reference / "methods.md": methods_page((reference / "methods.md").read_text("utf-8")),
    }
    for name in NOTEBOOKS:
        files[DOCS / "notebooks" / f"{name}.ipynb"] = notebook(DOCS / f"{name}.md")
    return files
