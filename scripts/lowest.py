"""Prints pip constraints that hold each requirement at the lowest version that we allow."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [needs for name, needs in project["optional-dependencies"].items() if name != "lint"]
lowest = {}  # an extra may need a later version than solo alone
for requirement in (r for needs in (project["dependencies"], *extras) for r in needs):
    if found := re.match(r"([\w-]+)>=([\d.]+)", requirement):
        lowest[found[1]] = found[2]
for name, version in lowest.items():
    print(f"{name}=={version}")
