"""The job's code with its line numbers, as findings cite it."""

from collections.abc import Container, Iterator

from distdebug.export.contents import Contents
from distdebug.text.words import shorten
from distdebug.views.scrubbing import REMOVED

_AROUND = 6
_MOST_SCRUBBED = 20


def whole(contents: Contents) -> dict[str, str]:
    """Return each cell and file, by the name that findings give it."""
    return {name: _numbered(lines, _cited(contents, name)) for name, lines in contents.code.items()}


def near_findings(contents: Contents) -> dict[str, str]:
    """Return the lines around those that the findings cite."""
    return near(contents.code, [(at.file, at.line) for it in contents.report.findings for at in it.locations])


def near(code: dict[str, dict[int, str]], places: list[tuple[str, int]]) -> dict[str, str]:
    """Return the lines of `code` around some places, each a file's name and a line's number."""
    listings = {}
    for name, lines in code.items():
        cited = {line for file, line in places if file == name}
        if shown := {n: line for n, line in lines.items() if any(abs(n - each) <= _AROUND for each in cited)}:
            listings[name] = _numbered(shown, cited)
    return listings


def _cited(contents: Contents, name: str) -> set[int]:
    return {at.line for finding in contents.report.findings for at in finding.locations if at.file == name}


def _numbered(lines: dict[int, str], marked: Container[int]) -> str:
    rows = (
        "   …\n" * (number > min(lines) and number - 1 not in lines) + f"{number:4} {' >'[number in marked]} {line}"
        for number, line in sorted(lines.items())
    )
    return "\n".join(row.rstrip() for row in rows)


def scrubbed(contents: Contents, others: list[str]) -> Iterator[str]:
    """Point out the lines of code that scrubbing changed. `others` is code that the export wrote itself."""
    lines = [(f"{name}:{n}", line) for name, listing in contents.code.items() for n, line in listing.items()]
    changed = {line.strip(): place for place, line in reversed(lines) if contents.was_scrubbed(line)}
    for line in (line.strip() for text in others for line in text.split("\n")):
        if REMOVED in line or contents.was_scrubbed(line):
            changed.setdefault(line, "a line")
    for line, place in list(changed.items())[:_MOST_SCRUBBED]:
        yield f"What was scrubbed from {place}, which now reads: {shorten(line, 120)}"
