"""Shortening the paths in text that is made to be shared: pages, figures and tables."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

_REST = r"""[^\s'"`<>,;]*"""
_PATH = re.compile(
    rf"""(?<![^\s'"`=\[({{,;:])(?:\w+://(?=[\w/])|~\w*/|[A-Z]:\\|/(?![\s/])){_REST}"""
)
_ENDING = ".:)]}!?"  # of the sentence around a path
_ROOTS = ("data", "home", "mnt", "root", "scratch", "tmp", "Users", "workspace")
_HOME = re.compile(r"(?:.*?/(?:home|Users)/[^/]+|/root|~\w*)(?=/|$)")
_HUB_CACHE = re.compile(r".*/(?:models|datasets)--([^/]+)/snapshots/[^/]+")
_CACHE = re.compile(r".*/(?:\.cache|Library/Caches)(?:/.*)?(?=/.)")
_LONGEST = 1024  # characters of a path with spaces


def shortener(texts: Iterable[str]) -> Callable[[str], str]:
    """A function that cuts each absolute path or URL in one of `texts` to its last two parts.

    Different paths stay different, by more parts or else by a number. The home folder and a
    cache's folders are never among the parts.

    Example:
        >>> texts = ["See /home/ann/cats/1.png.", "1/2 of /m/01g317"]
        >>> list(map(shortener(texts), texts))
        ['See .../cats/1.png.', '1/2 of /m/01g317']
    """
    spans = {text: list(_spans(text)) for text in texts}
    names = _names(text[start:end] for text, found in spans.items() for start, end in found)

    def shorten(text: str) -> str:
        for start, end in reversed(spans.get(text, [])):
            text = text[:start] + names[text[start:end]] + text[end:]
        return text

    return shorten


def _spans(text: str) -> Iterator[tuple[int, int]]:
    position = 0
    while found := _PATH.search(text, position):
        start, end = found.span()
        # Only the disk can tell whether a space lies inside a folder's name.
        for slash in re.finditer("/", text[end : start + _LONGEST].partition("\n")[0]):
            if os.path.isdir(text[start : (inside := found.end() + slash.start())]):
                end = inside + len(re.split(r"""[\s'"`<>,;]""", text[inside:], maxsplit=1)[0])
        path = text[start:end].rstrip(_ENDING)
        if _is_a_path(path):
            yield start, start + len(path)
        position = end


def _is_a_path(text: str) -> bool:
    """A unit such as `/s` is none, and neither is a class of Open Images such as `/m/01g317`."""
    if not text.startswith("/"):
        return True
    first, *rest = text.strip("/").split("/")
    if rest:
        return len(first) > 1 or len(rest) > 1 or os.path.isdir(f"/{first}")
    return first in _ROOTS or (bool(first) and os.path.isdir(text))


def _parts(path: str) -> list[str]:
    """Those that may be shown."""
    path = re.sub(r"^\w+://|^[A-Z]:", "", path.replace("\\", "/"))
    home = os.path.expanduser("~").rstrip("/")
    if hub := _HUB_CACHE.match(path):
        return ["/".join([*hub[1].split("--"), *filter(None, path[hub.end() :].split("/"))])]
    if private := _CACHE.match(path) or _HOME.match(path):
        return [part for part in path[private.end() :].split("/") if part]
    if home and f"{path}/".startswith(f"{home}/"):
        return [part for part in path[len(home) :].split("/") if part]
    parts = [part for part in path.split("/") if part]
    return parts[1:] or parts


def _names(paths: Iterable[str]) -> dict[str, str]:
    parts = {path: tuple(_parts(path)) for path in paths}
    endings = Counter(own[start:] for own in set(parts.values()) for start in range(len(own)))
    names = {}
    owners: dict[str, list[str]] = {}
    for path, own in parts.items():
        length = next((n for n in range(2, len(own)) if endings[own[-n:]] == 1), len(own))
        name = "/".join(["...", *own[-length:]])
        alike = owners.setdefault(name, [])
        if path.rstrip("/") not in alike:
            alike.append(path.rstrip("/"))
        number = alike.index(path.rstrip("/")) + 1
        names[path] = name + "/" * path.endswith("/") + f" ({number})" * (number > 1)
    return names
