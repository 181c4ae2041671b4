"""MkDocs' hooks: the repository's other files as pages, and a search entry for each key and flag.

Pages link to each other as they lie in the repository. A file outside docs/ that a page links to
becomes a page under repository/, so that the same link works on the site.
"""

import json
import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[2]
_OUTSIDE = "repository/"
_CODE_OR_LINK = re.compile(r"^```.*?^```$|`[^`\n]*`|\]\((?!\w+:)([^)#\s]+)", re.S | re.M)
_ROW = re.compile(r"<tr>(\s*<td><code>([\w.-]+).*?)</tr>", re.S)
_WITH_ROWS = ("reference/keys.md", "reference/commands.md")
_LANGUAGES = {".py": "python", ".yaml": "yaml", ".toml": "toml", ".sh": "bash", ".sbatch": "bash"}

_origins: dict[str, str] = {}  # the path in the repository of each page under repository/
_rows: list[dict[str, Any]] = []


def _target(page: str, link: str) -> str:
    """The path in the repository to which a page's link leads."""
    origin = _origins.get(page, f"docs/{page}")
    return posixpath.normpath(posixpath.join(posixpath.dirname(origin), link))


def _on_site(path: str) -> str:
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return f"{_OUTSIDE}{path.removesuffix('.md').replace('/.', '/').lstrip('.')}.md"


def _as_page(path: str) -> str:
    file = ROOT / path
    if file.suffix == ".md":
        return file.read_text("utf-8")
    if file.is_dir():
        text = "\n".join(sorted(each.name for each in file.glob("[!._]*")))
    else:
        text = file.read_text("utf-8")
    return f"# {path}\n\n````{_LANGUAGES.get(file.suffix, 'text')}\n{text}\n````\n"


def on_files(files: Any, config: Any) -> None:
    _origins.clear()
    _rows.clear()
    pages = list(files.documentation_pages())
    wanted = ["CHANGELOG.md", "CONTRIBUTING.md"]
    while pages or wanted:
        if not wanted:
            page = pages.pop()
            links = filter(None, _CODE_OR_LINK.findall(page.content_string))
            wanted = [_target(page.src_uri, link) for link in links]
            continue
        path = wanted.pop()
        uri = _on_site(path)
        # A link to nothing stays as it is, for MkDocs to report.
        if uri not in _origins and not path.startswith(("docs/", "..")) and (ROOT / path).exists():
            _origins[uri] = path
            inclusion = InclusionLevel.NOT_IN_NAV
            pages.append(File.generated(config, uri, content=_as_page(path), inclusion=inclusion))
            files.append(pages[-1])


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    uri = page.file.src_uri
    if uri in _origins:  # the README repeats the guides, and source is not the manual
        page.meta["search"] = {"exclude": page.parent is None, "boost": 0.6}
    elif uri.startswith("reference/"):  # a guide answers a question in words better
        page.meta["search"] = {"boost": 0.7}

    def moved(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0]
        target = _on_site(_target(uri, match[1]))
        return "](" + posixpath.relpath(target, posixpath.dirname(uri) or ".")

    return _CODE_OR_LINK.sub(moved, markdown)


def on_page_content(html: str, page: Any, **_: Any) -> str:
    """Give the row of each key and flag an anchor, to which the search can lead."""
    if page.file.src_uri not in _WITH_ROWS:
        return html
    taken = set(re.findall(r' id="([^"]*)"', html))

    def anchored(row: re.Match[str]) -> str:
        anchor = name = row[2]
        while anchor in taken:
            anchor += "_"
        taken.add(anchor)
        meaning = re.sub(r"<(?!/?code>)[^>]*>", "", row[1].rpartition("<td>")[2]).strip()
        section = re.findall(r"<h2[^>]*>([^<]*)", html[: row.start()])[-1]
        text = f"<p>{section}: {meaning}</p>" if name.startswith("-") else f"<p>{meaning}</p>"
        if not name.isupper():
            _rows.append({"location": f"{page.url}#{anchor}", "title": name, "text": text})
        return f'<tr id="{anchor}">{row[1]}</tr>'

    return _ROW.sub(anchored, html)


@event_priority(-50)  # after the index is written, and before it is copied into a script
def on_post_build(config: Any) -> None:
    path = Path(config.site_dir, "search", "search_index.json")
    index = json.loads(path.read_text("utf-8"))
    index["docs"] += _rows
    path.write_text(json.dumps(index), "utf-8")
