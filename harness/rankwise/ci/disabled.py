"""PyTorch's convention for disabled tests: the issues, the list, and what switches a test back on."""

import difflib
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankwise.records.errors import UsageError
from rankwise.records.files import read_text, replace_text

_SYSTEMS = {"linux": ("linux",), "darwin": ("mac", "macos"), "win32": ("win", "windows")}
# Each of these is on when PYTORCH_TEST_WITH_<value> is 1.
_MODES = {"asan": "ASAN", "dynamo": "DYNAMO", "dynamo_wrapped": "DYNAMO", "inductor": "INDUCTOR", "slow": "SLOW"}
_BUILDS = ("rocm", "xpu")
PLATFORMS = sorted([*(name for names in _SYSTEMS.values() for name in names), *_MODES, *_BUILDS])
# pytest ends a warning with this, and `rankwise disabled import` looks for it.
UNMATCHED = "matches no collected test"

# Markdown turns `__main__` into `main` or `**main**`.
_NAME = r"(?P<test>\w+(?:\[.*\])?)(?:\s*\(\s*(?P<module>[\w*.]+?)(?:\s*\.\s*(?P<cls>\w+))?\s*\))?"
_TITLE = re.compile(rf"^[\s#*]*DISABLED\s+{_NAME}\s*(?:#\s*(?P<number>\d+))?[ \t*]*(?:·.*)?$", re.I | re.M)
_PLATFORM_LINE = re.compile(r"^[ \t*_>#-]*platforms?[ \t*_]*(?::|\r?$)(.*)$", re.I | re.M)
_LIST_ITEM = re.compile(r"[\s>]*(?P<bullet>(?:[-*+•]|\d+[.)])\s+)?(?:\[(?P<box>[ xX])\]\s*)?(?P<names>.*)")
_FIXES = re.compile(r"\b(?:fix(?:e[sd])?|(?:close|resolve)[sd]?):?\s+(?:#|https?://\S+?/issues/)(\d+)", re.I)


@dataclass(frozen=True)
class Entry:
    """One disabled test, with the number and URL of its issue. No platforms means all."""

    test: str
    cls: str
    number: str
    url: str
    platforms: tuple[str, ...]

    @property
    def key(self) -> str:
        return f"{self.test} (__main__.{self.cls})" if self.cls else f"{self.test} (__main__)"

    def covers(self, name: str, cls: str) -> bool:
        """Whether it names this test. A name without parameters covers all of them, and the class matches by prefix."""
        names = (name.casefold(), name.partition("[")[0].casefold())
        return self.test.casefold() in names and cls.casefold().startswith(self.cls.casefold())

    def is_of_the_issue(self, other: "Entry") -> bool:
        """A test may have had several issues, and another repository has the same numbers."""
        if self.url and other.url:
            return self.url.rstrip("/").casefold() == other.url.rstrip("/").casefold()
        return bool(self.number) and self.number == other.number and self.key.casefold() == other.key.casefold()

    def applies(self, here: set[str]) -> bool:
        return not self.platforms or bool(here.intersection(self.platforms))

    def misspellings(self) -> Iterator[str]:
        for name in self.platforms:
            if name not in PLATFORMS:
                guess = difflib.get_close_matches(name, PLATFORMS, 1)
                hint = f"did you mean {guess[0]}?" if guess else f"known: {', '.join(PLATFORMS)}"
                yield f"{self.key}: unknown platform {name!r} disables nothing; {hint}"


def platforms_here(environment: Mapping[str, str], torch_version: str) -> set[str]:
    """The platform names that describe this run."""
    modes = {name for name, flag in _MODES.items() if environment.get(f"PYTORCH_TEST_WITH_{flag}") == "1"}
    builds = {n for n in _BUILDS if n in torch_version or environment.get(f"PYTORCH_TEST_WITH_{n.upper()}") == "1"}
    return {*_SYSTEMS.get(sys.platform, ()), *modes, *builds}


def reenabled_issues(environment: Mapping[str, str]) -> set[str]:
    """The numbers of the issues that this pull request says it fixes."""
    texts = "\n".join(environment.get(name, "") for name in ("PR_BODY", "COMMIT_MESSAGES"))
    return {*_FIXES.findall(texts), *re.findall(r"\d+", environment.get("REENABLED_ISSUES", ""))}


def _entry(name: re.Match[str], number: object, url: object, platforms: list[str]) -> Entry:
    link = str(url or "").strip()
    in_link = re.search(r"/issues/(\d+)", link)
    module = (name["module"] or "").strip("_*").casefold()
    cls = name["cls"] or ("" if module in ("", "main") else name["module"])
    cleaned = (platform.strip(" \t\xa0*_`.").lower() for platform in platforms)
    known_as = str(number or (in_link[1] if in_link else "")).strip()
    return Entry(name["test"], cls, known_as, link, tuple(dict.fromkeys(filter(None, cleaned))))


def _json(text: str, path: Path) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None


def _rows(path: Path) -> dict[str, Any]:
    rows = _json(read_text(path).strip() or "{}", path)
    if not isinstance(rows, dict):
        raise UsageError(f"{path} is not a disabled list: it must be a JSON object")
    return rows


def _read_row(key: str, row: Any, path: Path) -> Entry | None:
    """One row of a list as an entry. None for a key that is no test's name; upstream's list has some."""
    if not (isinstance(row, list) and len(row) in (2, 3) and isinstance(row[-1], list)):
        raise UsageError(f"{path}: {key!r} must be [number, url, [platforms]] or [url, [platforms]]")
    name = re.fullmatch(_NAME, key.strip())
    return name and _entry(name, row[0] if len(row) == 3 else None, row[-2], list(map(str, row[-1])))


def read_list(path: Path) -> tuple[list[Entry], list[str]]:
    """The entries of a list, and a warning for each that cannot work as written."""
    read = {key: _read_row(key, row, path) for key, row in _rows(path).items()}
    entries = [entry for entry in read.values() if entry]
    warnings = [f"{key!r} is not a test's name" for key, entry in read.items() if not entry]
    return entries, warnings + [warning for entry in entries for warning in entry.misspellings()]


def update_list(path: Path, entries: list[Entry], closed: Sequence[Entry] = ()) -> list[Entry]:
    """Add or replace the entries, and remove the rows of the `closed` issues, which it returns. Other rows stay."""
    rows = _rows(path) if path.exists() else {}
    listed = {key: entry for key, row in rows.items() if (entry := _read_row(key, row, path))}
    keys = {entry.key.casefold(): key for key, entry in listed.items()}
    still_open = {entry.key.casefold() for entry in entries}
    removed = {
        key: entry
        for key, entry in listed.items()
        if entry.key.casefold() not in still_open and any(map(entry.is_of_the_issue, closed))
    }
    rows = {key: row for key, row in rows.items() if key not in removed}
    for entry in entries:
        rows[keys.get(entry.key.casefold(), entry.key)] = [entry.number, entry.url, list(entry.platforms)]
    replace_text(path, json.dumps(rows, indent=2) + "\n")
    return list(removed.values())


def read_issues(path: Path, repository: str) -> tuple[list[Entry], list[Entry], list[str]]:
    """From gh's JSON or one pasted issue: the open entries, the closed ones, and the titles that disable nothing."""
    text = read_text(path).strip()
    repository = _repository_url(repository)
    if not re.match(r"\{|\[\s*[{\]]", text):
        return [_pasted_issue(text, path, repository)], [], []
    issues = _json(text, path)
    merged: dict[str, Entry] = {}
    closed, ignored = [], []
    for issue in issues if isinstance(issues, list) else [issues]:
        if not isinstance(issue, dict) or not {"title", "body"} <= issue.keys():
            raise UsageError(f"{path}: each issue needs its title and body; use --json number,title,body,url,state")
        title = _TITLE.match(str(issue["title"]).strip())
        is_closed = str(issue.get("state")).upper() == "CLOSED"
        if not title:
            ignored += [] if is_closed else [str(issue["title"])]
            continue
        entry = _entry(title, issue.get("number"), issue.get("url"), _platforms(str(issue["body"] or "")))
        if is_closed:
            closed.append(entry)
            continue
        if other := merged.get(entry.key):  # Two issues for one test: it is off wherever either says so.
            both = other.platforms and entry.platforms and tuple(dict.fromkeys(other.platforms + entry.platforms))
            entry = Entry(other.test, other.cls, other.number, other.url, both)
        merged[entry.key] = entry
    return list(merged.values()), closed, ignored


def _repository_url(name: str) -> str:
    """A repository's URL, from OWNER/NAME or from an address as a browser or git shows it."""
    match = re.fullmatch(
        r"(?:(?:https?://|git@)?([\w-]+\.[\w.-]+)[/:])?([\w-]+/[\w.-]+?)(?:\.git)?(?:/.*)?", name.strip()
    )
    if not match:
        raise UsageError(f"--repo takes OWNER/NAME or the repository's URL, not {name!r}")
    return f"https://{match[1] or 'github.com'}/{match[2]}"


def _pasted_issue(text: str, path: Path, repository: str) -> Entry:
    titles = list(_TITLE.finditer("\n".join(line.strip()[:1000] for line in text.splitlines() if line.strip())))
    if not titles:
        raise UsageError(f"{path} has no title like `DISABLED test_x (__main__.Class)`")
    if len({(title["test"].casefold(), (title["cls"] or "").casefold()) for title in titles}) > 1:
        raise UsageError(f"{path} has the titles of several DISABLED issues; paste one, or use gh's JSON")
    number = next(filter(None, (title["number"] for title in titles)), "")
    url = f"{repository}/issues/{number}" if number else ""
    return _entry(titles[0], number, url, _platforms(text))


def _platforms(body: str) -> list[str]:
    """The names on the line `Platforms:`, and in a list below it. A browser's copy of that has lost its bullets."""
    heading = _PLATFORM_LINE.search(body.replace("\xa0", " "))
    if not heading:
        return []
    names = _words(heading[1])
    is_listed = not names
    for item in filter(None, map(_LIST_ITEM.match, filter(str.strip, body[heading.end() :].splitlines()))):
        words = _words(item["names"])
        is_item = item["bullet"] and is_listed and (len(words) == 1 or (words[:1] and words[0] in PLATFORMS))
        if not is_item and not set(words) <= set(PLATFORMS):
            break
        if item["box"] != " ":
            names += words[:1] if is_item and "," not in item["names"] else words
    return names


def _words(text: str) -> list[str]:
    return [word for each in re.split(r"[,;\s]+", text) if (word := each.strip("*_`.").lower())]
