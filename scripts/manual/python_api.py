"""docs/reference/python.md, from the public names' source.

Signatures are read from the source's text and only solo's own docstrings are shown, so the page
does not depend on the versions of Python and torch.
"""

import ast
import functools
import importlib
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from .blocks import escaped

PACKAGES = [
    *("solo", "solo.backbones", "solo.config", "solo.config.fields", "solo.data"),
    *("solo.distributed", "solo.eval", "solo.eval.classifier", "solo.evaluation", "solo.losses"),
    *("solo.methods", "solo.nn", "solo.nn.masks", "solo.optim", "solo.rng", "solo.schedules"),
    *("solo.utils.knn", "solo.utils.lars", "solo.utils.misc", "solo.utils.momentum"),
]
_WITHOUT_ALL = {"solo.nn.masks": ["blockwise", "random_blocks", "random_patches"]}
# What solo's own trainer calls. To show a name here would promise that it stays.
_INTERNAL = {"from_plan", "set_length", "forward_pass", "add_to_validation", "bank_step", "setup"}
_INTRODUCTION = """\
# Python API

Every name here can be reached after `import solo`. The [guide](../python.md) shows how they work
together, also with your own Trainer or loop.

<!-- `make reference` writes this page from the docstrings. -->"""
_SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Example):\n((?:(?: .*)?\n)*)", re.M)
_WIDTH = 88

Definition = ast.FunctionDef | ast.ClassDef


@functools.cache
def _source(module: str) -> tuple[list[str], ast.Module]:
    text = Path(inspect.getfile(sys.modules[module])).read_text("utf-8")
    return text.splitlines(), ast.parse(text)


def _definition(value: Any) -> Definition:
    """The last one of that name, since overloads come first."""
    nodes = [node for node in _source(value.__module__)[1].body if isinstance(node, Definition)]
    return [node for node in nodes if node.name == value.__name__][-1]


def _assigned(node: ast.stmt) -> str:
    """The name that a statement gives a value or a type, if any."""
    if isinstance(node, ast.Assign):
        return ast.unparse(node.targets[0])
    return ast.unparse(node.target) if isinstance(node, ast.AnnAssign) else ""


def _with_comments(node: ast.stmt, module: str) -> str:
    lines = _source(module)[0]
    first = node.lineno - 1
    while lines[first - 1].lstrip().startswith("#"):
        first -= 1
    return "\n".join(lines[first : node.end_lineno])


def _parameters(node: ast.FunctionDef, module: str) -> Iterator[str]:
    def one(argument: ast.arg, default: ast.expr | None = None, stars: str = "") -> str:
        text = stars + ast.unparse(argument)
        if default is None:
            return text
        # A constant's value says more than its name.
        value = vars(sys.modules[module]).get(ast.unparse(default))
        shown = repr(value) if type(value) in (int, float, str) else ast.unparse(default)
        return f"{text} = {shown}"

    args = node.args
    positional = [*args.posonlyargs, *args.args]
    defaults = [None] * (len(positional) - len(args.defaults)) + list(args.defaults)
    for argument, default in zip(positional, defaults, strict=True):
        if argument.arg not in ("self", "cls"):
            yield one(argument, default)
    if args.vararg or args.kwonlyargs:
        yield one(args.vararg, stars="*") if args.vararg else "*"
    yield from map(one, args.kwonlyargs, args.kw_defaults)
    if args.kwarg:
        yield one(args.kwarg, stars="**")


def _signature(name: str, node: ast.FunctionDef, module: str) -> str:
    result = ast.unparse(node.returns) if node.returns else "None"
    if any("property" in ast.unparse(decorator) for decorator in node.decorator_list):
        return f"{name}: {result}"
    parameters = list(_parameters(node, module))
    end = ")" if result == "None" else f") -> {result}"
    line = f"{name}({', '.join(parameters)}{end}"
    if len(line) <= _WIDTH:
        return line
    return "\n".join([f"{name}(", *(f"    {parameter}," for parameter in parameters), end])


def _python(code: str) -> str:
    return f"```{'pycon' if code.startswith('>>>') else 'python'}\n{code}\n```"


def _docstring(node: Definition) -> Iterator[str]:
    """A docstring in Google's style, as Markdown."""
    prose, *sections = _SECTION.split((ast.get_docstring(node) or "") + "\n")
    yield escaped(prose.strip())
    for title, indented, after in zip(sections[::3], sections[1::3], sections[2::3], strict=True):
        body = textwrap.dedent(indented).strip()
        if title == "Example":
            yield from ("**Example**", _python(body))
        elif title in ("Returns", "Yields"):
            yield f"**{title}:** {escaped(' '.join(body.split()))}"
        else:
            entries = (" ".join(entry.split()) for entry in re.split(r"\n(?=\S)", body))
            named = (re.sub(r"^([\w*, .]+):", r"`\1`:", entry) for entry in entries)
            yield f"**{title.replace('Args', 'Arguments')}**"
            yield "\n".join(f"- {escaped(entry)}" for entry in named)
        yield escaped(after.strip())


def _class(cls: type, node: ast.ClassDef) -> Iterator[str]:
    module = cls.__module__
    bases = ", ".join(map(ast.unparse, node.bases))
    head = f"class {node.name}({bases})" if bases else f"class {node.name}"
    if vars(cls).get("method_name") and hasattr(cls, "Config"):  # it only fills in its base's hooks
        yield from (_python(head), *_docstring(node))
        if (name := vars(cls)["method_name"]) != "linear":
            yield f"In a config it is `method: {name}`, with [these options](methods.md#{name})."
        return
    if module == "solo.config.schema":
        yield from (*_docstring(node), "It has an attribute for each [config key](keys.md).")
        return
    functions = {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}
    fields = [_with_comments(each, module) for each in node.body if _assigned(each)[:1].isalpha()]
    code = "\n".join([f"{head}:", *fields]) if fields else head
    if "__init__" in functions:
        code += "\n\n" + _signature(node.name, functions["__init__"], module)
    yield from (_python(code), *_docstring(node))
    for name, function in functions.items():
        if not name.startswith("_") and name not in _INTERNAL and ast.get_docstring(function):
            yield f"#### `{node.name}.{name}`"
            yield from (_python(_signature(name, function, module)), *_docstring(function))


def _constant(package: str, name: str) -> str:
    """Its assignment, in the package or in the module from which the package imports it."""
    for node in _source(package)[1].body:
        if _assigned(node) == name:
            return _python(_with_comments(node, package))
        if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]:
            return _constant(str(node.module), name)
    raise LookupError(f"{package} does not assign {name}")


def public_names(package: ModuleType) -> list[str]:
    return sorted(_WITHOUT_ALL.get(package.__name__) or package.__all__, key=str.lower)


def _link(name: str) -> str:
    return f"[`{name}`](#{name.replace('.', '').lower()})"


def python_page() -> str:
    overview = ["| Package | Holds |", "| --- | --- |"]
    parts = []
    first_names: dict[Any, str] = {}
    for package in map(importlib.import_module, PACKAGES):
        about = escaped(str(package.__doc__).strip())
        about = about.partition("\n\nThis file is for users.")[0]
        summary = " ".join(about.partition("\n\n")[0].split())
        overview.append(f"| {_link(package.__name__)} | {summary} |")
        parts += [f"## `{package.__name__}`", about]
        for name in public_names(package):
            value, whole = getattr(package, name), f"{package.__name__}.{name}"
            parts.append(f"### `{whole}`")
            is_code = inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value))
            if not (is_code and value.__module__.startswith("solo.")):
                parts.append(_constant(package.__name__, name))
            elif first_names.setdefault(value, whole) != whole:
                parts.append(f"The same as {_link(first_names[value])}.")
            elif isinstance(node := _definition(value), ast.ClassDef):
                parts += _class(value, node)
            else:
                parts += [_python(_signature(name, node, value.__module__)), *_docstring(node)]
    return "\n\n".join(filter(None, [_INTRODUCTION, "\n".join(overview), *parts])) + "\n"
