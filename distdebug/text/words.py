"""Small pieces of English and plain-text layout, shared by every message."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import TypeVar

from distdebug.text.controls import visible

Item = TypeVar("Item")


def spans(ranks: Iterable[int]) -> str:
    """[0, 1, 2, 5] -> "0-2, 5"."""
    runs = groupby(enumerate(sorted(set(ranks))), key=lambda pair: pair[1] - pair[0])
    pieces = ([rank for _, rank in run] for _, run in runs)
    return ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in pieces)


def who(ranks: Iterable[int], one: str = "", many: str = "") -> str:
    """ "rank 2" or "ranks 0-1", followed by the form of a verb that agrees with it."""
    unique = set(ranks)
    noun, verb = ("rank", one) if len(unique) == 1 else ("ranks", many or one)
    return f"{noun} {spans(unique)} {verb}".rstrip()


def count(number: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith(("ch", "s")) else "s")
    return f"{number} {noun if number == 1 else plural}"


def ordinal(number: int) -> str:
    suffix = "th" if 10 <= number % 100 <= 20 else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number}{suffix}"


def size(nbytes: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= scale:
            return f"{nbytes / scale:.{int(nbytes < 100 * scale)}f} {unit}"
    return f"{nbytes:.0f} B"


def listing(items: Sequence[str], most: int = 6) -> str:
    shown = ", ".join(items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def unit_name(path: str) -> str:
    """An FSDP unit's path as it reads in a sentence. nn.Sequential gives bare numbers."""
    return "the root" if path == "root" else f"layer {path}" if path.isdigit() else path


def paragraphs(*parts: str | None) -> str:
    return "\n\n".join(filter(None, parts))


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def printable(text: str) -> str:
    """Escape lone surrogates, which undecodable file names carry and JSON cannot."""
    return text.encode(errors="backslashreplace").decode()


def group_ranks(
    by_rank: Mapping[int, Item], key: Callable[[Item], Hashable] = lambda item: item
) -> list[tuple[list[int], Item]]:
    """Group the ranks whose items have equal keys. Each group comes with the item of its lowest rank."""
    groups: dict[Hashable, tuple[list[int], Item]] = {}
    for rank, item in sorted(by_rank.items()):
        groups.setdefault(key(item), ([], item))[0].append(rank)
    return list(groups.values())


def minority(groups: Iterable[list[int]]) -> list[int]:
    """Return the ranks outside the largest group, or all of them if no group is the largest."""
    *smaller, largest = sorted(groups, key=len)
    tie = not smaller or len(smaller[-1]) == len(largest)
    return sorted(rank for ranks in (*smaller, largest if tie else []) for rank in ranks)


def columns(rows: Sequence[Sequence[str]], indent: str = "  ") -> str:
    """Rows of equal length as aligned text. Columns that are empty throughout are left out."""
    rows = [list(map(visible, row)) for row in rows]  # first, because it changes the widths
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(c.ljust(w) for c, w in zip(row, widths, strict=True) if w) for row in rows)
    return "\n".join((indent + line).rstrip() for line in lines)
