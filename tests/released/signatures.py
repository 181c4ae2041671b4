"""Signatures as short texts, and whether calls written for one still fit another."""

import inspect
from inspect import Parameter

_PLAIN = (bool, int, float, str, type(None))
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def _default(parameter):
    if parameter.default is Parameter.empty:
        return "required"
    return repr(parameter.default) if isinstance(parameter.default, _PLAIN) else "optional"


def describe(function):
    """One "name kind default" for each parameter, or None where there is no signature."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [f"{p.name} {p.kind.name} {_default(p)}" for p in parameters]


def breaks(described, function):
    """The ways in which a call that fits `described` could fail, or mean something else."""
    now = inspect.signature(function).parameters
    kinds = {parameter.kind for parameter in now.values()}
    positional = [parameter for parameter in now.values() if parameter.kind in _POSITIONAL]
    problems = []
    matched = set()
    for place, text in enumerate(described):
        name, kind_name, default = text.split(" ", 2)
        kind = getattr(Parameter, kind_name)
        if kind in _VARIADIC:
            if kind not in kinds:
                problems.append(f"*{name} is gone")
            continue
        by_name = kind != Parameter.POSITIONAL_ONLY and not name.startswith("_")
        if kind == Parameter.KEYWORD_ONLY:
            parameter = now.get(name)
        else:
            parameter = positional[place] if place < len(positional) else None
        if parameter is None:
            problems.append(f"{name} is gone, or cannot be given as before")
            continue
        matched.add(parameter.name)
        if by_name and (parameter.name != name or parameter.kind == Parameter.POSITIONAL_ONLY):
            problems.append(f"{name} is renamed or has moved")
        elif default == "optional" and _default(parameter) == "required":
            problems.append(f"{name} is required")
        elif default not in ("required", "optional", _default(parameter)):
            problems.append(f"the default of {name} is {_default(parameter)}, not {default}")
    for parameter in now.values():
        new = parameter.name not in matched and parameter.kind not in _VARIADIC
        if new and _default(parameter) == "required":
            problems.append(f"the new parameter {parameter.name} is required")
    return problems
