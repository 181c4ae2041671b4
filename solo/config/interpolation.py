"""`${other.key}`, `${oc.env:NAME}` and `${NAME}` in a config's values."""

import os
import re
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from solo.config.convert import leaves
from solo.config.files import MAX_DEPTH, MAX_VALUES, Tree
from solo.errors import ConfigError

_REFERENCE = re.compile(r"\$\{\s*([^${}]*?)\s*\}")


def resolved(tree: Tree, key: str | None = None) -> Any:
    """`tree`, or one of its keys, with `${...}` replaced."""
    wanted = tree.get(key) if key else tree
    for name, value in leaves(wanted, f"{key}." if key else ""):
        if value == "???":
            raise ConfigError(f"{name} is ???, which stands for a value that you must give.", name)
    if not any("${" in str(value) for _, value in leaves(wanted)):
        return wanted
    _check_growth({name: str(value) for name, value in leaves(tree)})
    try:
        node = OmegaConf.create(_with_shell_variables(tree, tree))
        node = node[key] if key else node
        return OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node
    except OmegaConfBaseException as error:
        name = str(error.full_key)
        raise ConfigError(f"{name}: {str(error).splitlines()[0]}", name) from error


def _with_shell_variables(value: Any, tree: Tree) -> Any:
    if isinstance(value, dict):
        return {name: _with_shell_variables(item, tree) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_shell_variables(item, tree) for item in value]

    def spelled_out(found: re.Match[str]) -> str:
        return (
            f"${{oc.env:{found[1]}}}"
            if found[1] in os.environ and found[1] not in tree
            else found[0]
        )

    return _REFERENCE.sub(spelled_out, value) if isinstance(value, str) else value


def _check_growth(texts: dict[str, str]) -> None:
    """Values that name each other twice over would fill the memory. Count before resolving."""
    visits = 0

    def visit(key: str, depth: int) -> None:
        nonlocal visits
        visits += 1 + len(texts[key]) // 50
        if visits > MAX_VALUES or depth > MAX_DEPTH:
            raise ConfigError(f"{key}: its ${{...}} is circular, or expands to too much.", key)
        for reference in _REFERENCE.findall(texts[key]):
            # By its last name alone, which covers relative references and whole blocks.
            last = re.split(r"[.:\[\]]+", reference.split(",")[0].strip("]"))[-1]
            exact = [name for name in texts if f"{name}.".startswith(f"{reference}.")]
            for name in exact or (n for n in texts if n != key and last in n.split(".")):
                visit(name, depth + 1)

    for key, text in texts.items():
        if "${" in text:
            visit(key, 0)
