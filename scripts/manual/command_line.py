"""docs/reference/commands.md, from the parsers' actions. Their help's layout varies with Python."""

import argparse
from collections.abc import Iterator

import solo
from solo.cli.app import _parser
from solo.config.tasks import TASKS

from .blocks import escaped

_INTRODUCTION = """\
# Commands

`solo COMMAND --help` prints the same arguments and flags, and `solo --version` the version. A
default stands in parentheses after a flag's meaning. See the guides for what
[MODEL](../weights.md#what-a-model-is), [IMAGES](../data.md) and [PREDICTOR](../predicting.md)
may be, and [Config keys](keys.md) for `KEY=VALUE`.

<!-- `make reference` writes this page from solo/cli/. -->"""
_EXIT_STATUS = """\
## Exit status

| Status | Meaning |
| --- | --- |
| 0 | Done |
| 1 | A failure while running |
| 2 | A mistake in the command, the config or the data. The message names it, and the remedy. |
| 130, 143 | Stopped by Ctrl-C or by SIGTERM |"""

# The flags of each shared group: a flag's row, and the commands that take it.
Shared = dict[str, dict[str, list[str]]]


def _value(action: argparse.Action) -> str:
    """What follows a flag, or stands for an argument."""
    if isinstance(action.metavar, tuple):
        return " ".join(action.metavar)
    choices = "{" + ",".join(map(str, action.choices)) + "}" if action.choices else None
    name = action.metavar or choices or action.dest.upper()
    forms: dict[object, str] = {0: "", "+": f"{name}...", "*": f"[{name}...]", "?": f"[{name}]"}
    return forms.get(action.nargs, name)


def _usage(action: argparse.Action) -> str:
    return " ".join([*action.option_strings[:1], _value(action)]).strip()


def _row(action: argparse.Action) -> str:
    """Without the last bar, so that a cell can be added."""
    choices = list(action.choices or ())
    usage = _usage(action).partition(" {")[0] if action.option_strings else _usage(action)
    names = ", ".join(f"`{name}`" for name in [usage, *action.option_strings[1:]])
    meaning = escaped(action.help or "").replace("%%", "%").replace("|", "\\|")
    if choices:
        listed = "one of " + ", ".join(f"`{choice}`" for choice in choices)
        meaning = f"{listed}{'; ' * meaning[:1].isalpha() or ' '}{meaning}".strip()
    return f"| {names} | {meaning}"


def _grouped(
    command: str, parser: argparse.ArgumentParser
) -> Iterator[tuple[str | None, argparse.Action]]:
    """Each action, with the title of its shared group, or None if it is the command's own."""
    for group in parser._action_groups:
        for action in group._group_actions:
            if action.dest == "help" or action.help == argparse.SUPPRESS:
                continue
            if group not in (parser._positionals, parser._optionals):
                yield group.title, action
            elif command in (*TASKS, "verify") and action.dest not in ("layer", "steps"):
                yield "training", action
            else:
                yield None, action


def _link(heading: str, text: str) -> str:
    anchor = heading.lower().replace("'", "").replace(" ", "-")
    return f"[{text}](#{anchor})"


def _command(name: str, summary: str, parser: argparse.ArgumentParser, shared: Shared) -> list[str]:
    actions = list(_grouped(name, parser))
    needed = [
        _usage(action) for _, action in actions if action.required or not action.option_strings
    ]
    usage = " ".join(["solo", name, *needed, *["[FLAGS]"] * (len(actions) > len(needed))])
    if name in solo.__all__:
        summary += f" In Python it is [`solo.{name}`](python.md#solo{name})."
    parts = [f"## solo {name}", summary, f"```text\n{usage}\n```"]
    if rows := [f"{_row(action)} |" for title, action in actions if not title]:
        parts.append("\n".join(["| Argument | Meaning |", "| --- | --- |", *rows]))
    links = {}
    for title, action in actions:
        if title:
            shared.setdefault(title, {}).setdefault(_row(action), []).append(name)
            links[title] = _link(f"Flags for {title}", title)
    if links:
        parts.append(f"It takes the flags for {_listed(list(links.values()))}.")
    return parts


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _group(title: str, rows: dict[str, list[str]]) -> list[str]:
    commands = list(dict.fromkeys(name for names in rows.values() for name in names))
    lines = ["| Flag | Meaning |", "| --- | --- |"]
    for row, names in rows.items():
        others = [f"`{name}`" for name in commands if name not in names]
        lines.append(f"{row}{f'. Not for {_listed(others)}.' if others else ''} |")
    takers = _listed([_link(f"solo {name}", f"`{name}`") for name in commands])
    return [f"## Flags for {title}", f"These are shared by {takers}.", "\n".join(lines)]


def commands_page() -> str:
    [commands] = [a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction)]
    overview = ["| Command | Job |", "| --- | --- |"]
    sections = []
    shared: Shared = {}
    for entry in commands._choices_actions:
        name, job = entry.dest, escaped(entry.help or "")
        job = job[:1].upper() + job[1:]
        overview.append(f"| {_link(f'solo {name}', f'solo {name}')} | {job} |")
        sections += _command(name, f"{job}.", commands.choices[name], shared)
    for title, rows in shared.items():
        sections += _group(title, rows)
    return "\n\n".join([_INTRODUCTION, "\n".join(overview), *sections, _EXIT_STATUS]) + "\n"
