"""The ranks by mesh dimension, who holds which slice of each tensor, and the collectives that each module causes."""

import math
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product

from distdebug.diagnose import describe
from distdebug.diagnose.topology import Topology, is_compiled
from distdebug.recording import events as ev
from distdebug.recording.model import Recording
from distdebug.recording.ranks import Rank
from distdebug.recording.signatures import CREATIONS
from distdebug.text.words import columns, count, group_ranks, listing, paragraphs, spans, who
from distdebug.views.display import Panel, Table

_MOST_MESHES = 4
_WIDEST = 8
_MOST_ROWS = 40
_MOST_DETAILED = 4
_MOST_CALLS = 2_000
_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")


@dataclass(frozen=True)
class Grid:
    """A mesh as blocks of rows. Columns are its last dimension, rows the one before, and blocks all the others."""

    title: str
    columns: list[str]
    blocks: list[tuple[str, list[tuple[str, list[int]]]]]
    """Each block's label and its rows, each with its label and its ranks."""

    def text(self) -> str:
        rows = [[block, row, *map(str, ranks)] for block, rows in self.blocks for row, ranks in rows]
        heads = ["", "", *self.columns]
        full = [row + [""] * (len(heads) - len(row)) for row in rows]
        return f"{self.title}\n{columns([heads] * any(heads) + full)}"


@dataclass(frozen=True)
class Slice:
    """A part of a tensor, and the ranks that hold it."""

    ranks: tuple[int, ...]
    text: str
    box: tuple[float, float, float, float]
    """Its top, left, height and width, as shares of a picture of the whole tensor."""


@dataclass(frozen=True)
class Tensor:
    name: str
    kind: str
    placements: str
    slices: tuple[Slice, ...]


class Mesh(Panel):
    """How a job is laid out over its ranks."""

    _tab = "mesh"

    def __init__(self, recording: Recording, name: str = "") -> None:
        topology = Topology(recording)
        self._name = name
        self._grids = _grids(recording, topology)
        self._groups = _groups(recording, topology)
        self._tensors = [tensor for tensor in _tensors(recording, topology) if name in tensor.name]
        self._modules = _modules(recording)

    def _text(self) -> str:
        rows = _folded([it.name, it.kind, it.placements] for it in self._tensors)
        tensors = _table(["tensor", "shape", "placements"], rows, "")
        if self._name:
            details = [_slices(tensor) for tensor in self._tensors[:_MOST_DETAILED]]
            rest = tensors.text() if len(self._tensors) > _MOST_DETAILED else ""
            return paragraphs(*details, rest) or f"No recorded parameter or DTensor has {self._name!r} in its name."
        tables = (table.text() for table in (self._groups, tensors, self._modules) if table.rows)
        split = next((it.name for it in self._tensors if len(it.slices) > 1), None)
        hint = split and f"job.mesh({split!r}) shows who holds which slice."
        return paragraphs(*(grid.text() for grid in self._grids), *tables, hint)


def parts(view: Mesh) -> tuple[list[Grid], Table, list[Tensor], Table]:
    return view._grids, view._groups, view._tensors, view._modules


def _slices(tensor: Tensor) -> str:
    rows = [[who(each.ranks), each.text] for each in tensor.slices]
    return f"{tensor.name}  {tensor.kind}  {tensor.placements}\n{columns(rows)}"


def _table(header: list[str], rows: list[list[str]], title: str, most: int = _MOST_ROWS) -> Table:
    more = [[f"… {len(rows) - most} more", *[""] * (len(header) - 1)]] if len(rows) > most else []
    return Table(header, rows[:most] + more, title=title)


def _folded(rows: Iterable[list[str]]) -> list[list[str]]:
    """Merge rows that differ only in a layer's number, as `model.layers.{0-31}.mlp`."""
    numbers: dict[tuple[str, ...], list[int]] = {}
    for name, *cells in rows:
        index = _INDEX.search(name)
        around = (name[: index.start()], name[index.end() :]) if index else (name, "")
        numbers.setdefault((*around, *cells), []).extend([int(index[0][:9])] if index else [])
    return [
        [head + (f"{{{spans(found)}}}" if len(set(found)) > 1 else spans(found)) + tail, *cells]
        for (head, tail, *cells), found in numbers.items()
    ]


def _grids(recording: Recording, topology: Topology) -> list[Grid]:
    meshes = {
        (it.dimensions, it.shape, it.ranks): it for rank in recording.ranks for it in topology.meshes(rank.number)
    }
    # A flattened mesh has nothing to add to the picture, and is in the table of groups.
    covered = {rank for mesh in meshes.values() if len(mesh.shape) > 1 for rank in mesh.ranks}
    shown = [mesh for mesh in meshes.values() if len(mesh.shape) > 1 or not covered.issuperset(mesh.ranks)]
    if shown:
        return [_grid(mesh) for mesh in shown[:_MOST_MESHES]]
    ranks = list(range(len(recording.ranks)))
    rows = [("", ranks[start : start + _WIDEST]) for start in ranks[::_WIDEST]]
    return [Grid(f"{count(len(ranks), 'rank')}, with no DeviceMesh", [""] * len(rows[0][1]), [("", rows)])]


def _grid(mesh: ev.Mesh) -> Grid:
    sizes = list(zip(mesh.dimensions, mesh.shape, strict=True))
    title = f"A mesh of {count(len(mesh.ranks), 'rank')}: " + " x ".join(f"{name}={size}" for name, size in sizes)
    labels = [[f"{name}={index}" for index in range(size)] for name, size in sizes if size > 1]
    *outer, rows, last = [[""]] * (2 - len(labels)) + labels
    ranks = iter(mesh.ranks)
    if len(last) > _WIDEST:  # the last dimension fills a block, row after row
        parts = [last[start : start + _WIDEST] for start in range(0, len(last), _WIDEST)]
        lines = [(f"{part[0]}-{part[-1].rpartition('=')[2]}", len(part)) for part in parts]
        names = (", ".join(filter(None, block)) for block in product(*outer, rows))
        folded = [(name, [(line, list(islice(ranks, length))) for line, length in lines]) for name in names]
        return Grid(title, [""] * _WIDEST, folded)
    blocks = [(", ".join(block), [(row, list(islice(ranks, len(last)))) for row in rows]) for block in product(*outer)]
    return Grid(title, last, blocks)


def _label(group: ev.Group) -> str:
    return group.dimension or ("default" if group.default else f"group {group.name[:8]}")


def _groups(recording: Recording, topology: Topology) -> Table:
    """List each dimension and each hand-made group, with what was seen to run along it."""
    members: dict[str, dict[tuple[int, ...], None]] = {}
    uses: dict[str, dict[str, None]] = {}
    for rank in recording.ranks:
        latest = {(_label(it), it.members): it for it in rank.groups.values() if rank.number in it.members}
        for (label, ranks), group in latest.items():
            if len(ranks) > 1 and ranks not in members.setdefault(label, {}):
                members[label][ranks] = None
                uses.setdefault(label, {}).update(dict.fromkeys(_uses(rank, group, topology)))
    rows = [
        [label, listing([f"[{spans(each)}]" for each in groups], most=2), listing(list(uses[label]), most=3)]
        for label, groups in sorted(members.items(), key=lambda it: not uses.get(it[0]))
        if groups
    ]
    return _table(["group", "ranks", "used for"], rows, "")


def _latest_first(rank: Rank) -> list[tuple[str, ev.Sharding]]:
    """Return a rank's models, and then the DTensors that are in no model."""
    return sorted(rank.shardings.items(), key=lambda it: (not any(each.path for each in it[1].pieces), -it[1].t))


def _uses(rank: Rank, group: ev.Group, topology: Topology) -> Iterator[str]:
    verbs = {"shard": "shards", "replicate": "replicates", "partial": "sums"}
    for name, sharding in _latest_first(rank):
        placements = {it for distinct in {piece.placements for piece in sharding.pieces} for it in distinct}
        ways = {(it.by, it.kind) for it in placements if it.by and rank.groups[it.group].name == group.name}
        for by, kind in sorted(ways - ({("DTensor", "replicate")} if ("DTensor", "shard") in ways else set())):
            yield f"{by} {verbs[kind]} {name}"
    calls = [call for call in islice(rank.calls.values(), _MOST_CALLS) if call.group == group.id]
    if any(call.issuer is ev.Issuer.PIPELINE for call in calls):
        yield "pipeline stages"
    if any(call.is_direct and call.op not in CREATIONS for call in calls):
        is_split = group.members in topology.guess_model_parallel_groups(rank.number)
        yield "your own collectives" + ", probably of a model that is split by hand" * is_split


def _tensors(recording: Recording, topology: Topology) -> Iterator[Tensor]:
    held: dict[str, dict[int, ev.Piece]] = {}
    for rank in recording.ranks:
        for name, sharding in _latest_first(rank):
            for piece in sharding.pieces:
                held.setdefault(f"{name}.{piece.path}".rstrip("."), {})[rank.number] = piece
    stages = [topology.stages(rank.number) for rank in recording.ranks]
    for name, pieces in held.items():
        # Pipeline stages may use the same names for layers of their own.
        versions = group_ranks({rank: (it.dtype, it.shape, stages[rank]) for rank, it in pieces.items()})
        for ranks, (_, _, stage) in versions:
            piece = pieces[ranks[0]]
            groups = recording.ranks[ranks[0]].groups
            placements = ", ".join(f"{_label(groups[it.group])}: {_placement(it)}" for it in piece.placements)
            kind = f"{piece.dtype}[{','.join(map(str, piece.shape))}]"
            slices = _slices_of({rank: pieces[rank] for rank in ranks}, topology)
            kind += f" in stage {spans(stage)}" if stage else ""
            yield Tensor(name, kind, placements or "each rank has its own", tuple(slices))


def _placement(placement: ev.Placement) -> str:
    if placement.kind == "shard":
        return "flat shard" if placement.dim is None else f"Shard({placement.dim})"
    return f"{placement.kind.capitalize()}()" if placement.by else "a copy (not in the plan)"


def _slices_of(pieces: dict[int, ev.Piece], topology: Topology) -> Iterator[Slice]:
    spots = {rank: _spot(rank, pieces, topology) for rank in pieces}
    owners: dict[int, Hashable] = {
        rank: (spots[rank], () if piece.placements else rank) for rank, piece in pieces.items()
    }
    for ranks, _ in group_ranks(owners):
        shape, start, size = spots[ranks[0]]
        ranges = ", ".join(f"{at}:{at + length}" for at, length in zip(start, size, strict=False))
        text = "nothing" if 0 in size else "all of it" if size == shape else f"[{ranges}]"
        piece = pieces[ranks[0]]
        text = "flat " * (piece.start is None and text.startswith("[")) + text
        text += ", a term of the sum" * any(it.kind == "partial" for it in piece.placements)
        yield Slice(tuple(ranks), text, _box(shape, start, size, piece))


def _spot(rank: int, pieces: dict[int, ev.Piece], topology: Topology) -> tuple[ev.Shape, ev.Shape, ev.Shape]:
    """Return the shape that a rank's piece is cut from, where it begins there, and its size."""
    piece = pieces[rank]
    if piece.start is not None or piece.size is None:
        return piece.shape, piece.start or (0,) * len(piece.shape), piece.shape if piece.size is None else piece.size
    # Flat shards follow each other in the order of their group's ranks.
    groups = (topology.group(rank, it.group) for it in piece.placements if it.kind == "shard")
    members = next((group.members for group in groups if group and rank in group.members), (rank,))
    before = (pieces[other].size or () for other in members[: members.index(rank)] if other in pieces)
    start = sum(map(math.prod, before)) if math.prod(piece.size) else 0
    return (math.prod(piece.shape),), (start,), piece.size


def _box(shape: ev.Shape, start: ev.Shape, size: ev.Shape, piece: ev.Piece) -> tuple[float, float, float, float]:
    """Picture the first two dimensions that are sharded, or a matrix as it is written."""
    sharded = sorted({it.dim for it in piece.placements if it.dim is not None})
    shares = [(at / (whole or 1), part / (whole or 1)) for whole, at, part in zip(shape, start, size, strict=False)]
    shown: Sequence[int] = range(2) if len(shape) <= 2 else [*sharded, -1, -1][:2]
    (top, height), (left, width) = (shares[dim] if 0 <= dim < len(shares) else (0.0, 1.0) for dim in shown)
    return top, left, height, width


def _modules(recording: Recording) -> Table:
    rows: dict[tuple[str, ...], str] = {}
    # Ranks with the same parameters run the same modules.
    models = {it.number: tuple(p.path for each in it.shardings.values() for p in each.pieces) for it in recording.ranks}
    for rank in (recording.ranks[ranks[0]] for ranks, _ in group_ranks(models)):
        units = {unit.path: unit.model for unit in rank.fsdp.units.values()}
        for call in list(rank.calls.values())[:_MOST_CALLS]:
            model = units.get(call.unit, "") if call.unit else call.module.partition(".")[0]
            module = call.module or (model if call.unit == ev.ROOT_UNIT else call.unit and f"{model}.{call.unit}")
            module = "(a bucket of gradients)" if call.is_ddp_reduction else module
            is_current = model not in rank.shardings or call.t >= rank.shardings[model].t
            if module and is_current and call.group in rank.groups:
                stack = rank.sites.get(call.site, ())
                phase = "backward" if any("backward" in it.function and not it.user for it in stack) else "forward"
                issuer = "your code" if call.issuer is ev.Issuer.USER else call.issuer.value
                issuer = "compiled code" if is_compiled(stack) else issuer
                key = (module, phase, call.op, _label(rank.groups[call.group]), issuer)
                rows.setdefault(key, describe.tensors(call))
    folded = _folded([*key, tensors] for key, tensors in rows.items())
    return _table(["module", "in the", "causes", "along", "by", "first on"], folded, "", most=200)
