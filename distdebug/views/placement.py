"""Where the tensors of each model are, as a module tree that folds what is uniform."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from itertools import groupby

from distdebug.recording import events as ev
from distdebug.recording.layouts import problems
from distdebug.recording.model import Recording
from distdebug.text.words import capital, group_ranks, listing, paragraphs, who
from distdebug.views.display import Table, TableView

_NOUNS = {
    "parameter": "parameters",
    "buffer": "buffers",
    "gradient": "gradients",
    "optimizer": "optimizer state",
    "attribute": "plain attributes",
    "unregistered": "unregistered layers",
    "input": "input",
    "stray": "parameters",
    "value": "tensors",
}
_MOST_PROBLEMS = 4


@dataclass(frozen=True)
class PlacedTensor:
    rank: int
    model: str
    path: str
    role: str
    device: str
    dtype: str
    shape: tuple[int, ...]
    problem: str
    """Why the tensor is on the wrong device, or empty if it is not."""


@dataclass(frozen=True)
class _Row:
    depth: int
    name: str
    what: str
    where: str
    remark: str = ""


class Placement(TableView):
    """Every tensor's device and dtype. `problems` says in sentences what is on the wrong device."""

    _empty = "No model has been seen yet."

    def __init__(self, now: dict[int, ev.Placed], before: dict[int, ev.Placed], *, ranked: bool = True) -> None:
        self._now = now
        self._ranked = ranked
        rows = {rank: tuple(_rows(placed, before.get(rank))) for rank, placed in now.items()}
        table = [
            [who(ranks) if ranked and index == 0 else "", "  " * row.depth + row.name, row.what, row.where, row.remark]
            for ranks, tree in group_ranks(rows)
            for index, row in enumerate(tree)
        ]
        marked = [index for index, (*_, remark) in enumerate(table) if remark]
        self._tables = [Table(["", "module", "holds", "on", ""], table, marked)] if now else []

    @classmethod
    def of(cls, recording: Recording) -> "Placement":
        ranks = recording.ranks
        # Changes are shown from one pause to the next.
        before = {rank.number: rank.placed_before for rank in ranks if rank.run.paused and rank.placed_before}
        return cls({rank.number: rank.placed for rank in ranks if rank.placed}, before)

    def __iter__(self) -> Iterator[PlacedTensor]:
        for rank, placed in self._now.items():
            for layout in placed.layouts:
                found = problems(layout)
                for e in layout.entries:
                    yield PlacedTensor(rank, layout.name, e.path, e.role, e.device, e.dtype, e.shape, found.get(e, ""))

    @property
    def problems(self) -> list[str]:
        return list(dict.fromkeys(self._sentences(most=None)))

    def _sentences(self, most: int | None) -> Iterator[str]:
        by_rank = {
            rank: tuple(dict.fromkeys(text for layout in placed.layouts for text in problems(layout).values()))
            for rank, placed in self._now.items()
        }
        for ranks, texts in group_ranks(by_rank):
            prefix = f"On {who(ranks)}, " if self._ranked else ""
            yield from (capital(f"{prefix}{text}.") for text in texts[:most])
            if most is not None and len(texts) > most:
                yield f"… and {len(texts) - most} more."

    def _text(self) -> str:
        return paragraphs(super()._text(), "\n".join(self._sentences(_MOST_PROBLEMS)))

    def _html(self) -> str | None:
        html, sentences = super()._html(), [[sentence] for sentence in self._sentences(_MOST_PROBLEMS)]
        return html + Table(["Wrong device"], sentences).html() if html and sentences else html


def _rows(placed: ev.Placed, before: ev.Placed | None) -> Iterator[_Row]:
    earlier = {
        (e.path, e.role, e.shape): e.device for layout in (before.layouts if before else ()) for e in layout.entries
    }
    for layout in placed.layouts:
        wrong = problems(layout)
        remarks = {}
        for entry in layout.entries:
            was = earlier.get((entry.path, entry.role, entry.shape), entry.device)
            parts = ("wrong device" if entry in wrong else "", f"was on {was}" if was != entry.device else "")
            remarks[entry] = "; ".join(filter(None, parts))
        # Inputs, and the loose tensors of a device error, have a row each.
        single = [entry for entry in layout.entries if entry.role == "input" or not layout.name]
        own = [entry for entry in layout.entries if entry not in single and (entry.shape or entry.role != "optimizer")]
        yield from _subtree(layout.name, [(_steps(entry.path), entry) for entry in own], remarks, 0)
        for entry in single:
            kind = f" {entry.dtype}[{','.join(map(str, entry.shape))}]" * bool(entry.dtype)
            what = "input" if entry.role == "input" else "tensor"
            yield _Row(bool(own), entry.path or "(no name)", what, entry.device + kind, remarks[entry])


def _steps(path: str) -> list[str]:
    return path.partition(":")[0].split(".")


def _subtree(
    name: str, entries: Sequence[tuple[list[str], ev.Entry]], remarks: dict[ev.Entry, str], depth: int
) -> Iterator[_Row]:
    if not entries:
        return
    states: dict[tuple[str, str], dict[str, None]] = {}
    floats: dict[str, set[str]] = {}
    for _, entry in entries:
        states.setdefault((entry.device, remarks[entry]), {})[entry.role] = None
        floats.setdefault(entry.role, set()).update([entry.dtype] if "float" in entry.dtype else [])
    uniform = len(states) == 1 and all(len(dtypes) <= 1 for dtypes in floats.values())
    if uniform or not any(steps for steps, _ in entries):
        for index, ((device, remark), roles) in enumerate(states.items()):
            dtypes = dict.fromkeys(e.dtype for _, e in entries if (e.device, remarks[e]) == (device, remark))
            what = ", ".join(_NOUNS.get(role, role) for role in roles)
            yield _Row(depth, "" if index else name, what, f"{device} {listing(list(dtypes))}", remark)
        return
    yield _Row(depth, name, "", "mixed")
    children: dict[str, list[tuple[list[str], ev.Entry]]] = {}
    for steps, entry in entries:
        children.setdefault(steps[0] if steps else "", []).append((steps[1:], entry))
    trees = [(child, list(_subtree("", inner, remarks, depth + 1))) for child, inner in children.items()]
    # Neighbours that look alike, such as a stack of layers, share their rows.
    for rows, run in groupby(trees, key=lambda tree: tree[1]):
        names = [child for child, _ in run]
        numbered = len(names) > 2 and all(re.fullmatch(r"(\w+\[)?\d+\]?", each) for each in names)
        first = rows[0]
        yield _Row(first.depth, f"{names[0]} to {names[-1]}" if numbered else listing(names, 3), *astuple(first)[2:])
        yield from rows[1:]
