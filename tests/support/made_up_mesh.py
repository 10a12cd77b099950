"""A made-up recording of 64 ranks on a (dp_replicate, dp_shard, tp) mesh, as `distdebug record` would leave it."""

import os
from contextlib import closing
from itertools import product
from pathlib import Path

from distdebug.recording import attempts
from distdebug.recording import events as ev
from distdebug.recording.folder import node_id
from distdebug.recording.writer import EventWriter

NAMES, SHAPE, STRIDES = ("dp_replicate", "dp_shard", "tp"), (2, 4, 8), (32, 8, 1)
LAYERS = 12


def _events(rank, place):
    yield ev.Started(os.getpid(), "", node_id())
    ids = [f"{name}/{rank - at * stride}" for name, at, stride in zip(NAMES, place, STRIDES, strict=True)]
    for id, name, at, size, stride in zip(ids, NAMES, place, SHAPE, STRIDES, strict=True):
        yield ev.Group(id, id, tuple(rank + (n - at) * stride for n in range(size)), "gloo", dimension=name)
    yield ev.Mesh(NAMES, SHAPE, tuple(range(64)), tuple(ids))
    fsdp = ev.Placement(ids[0], "replicate", "FSDP"), ev.Placement(ids[1], "shard", "FSDP", 0)
    rowwise, unplanned = ev.Placement(ids[2], "shard", "DTensor", 1), ev.Placement(ids[2], "replicate", "")
    _, shard, tp = place
    layer = {
        "down.weight": ((4096, 14336), (*fsdp, rowwise), (1024 * shard, 1792 * tp), (1024, 1792)),
        "norm.weight": ((4096,), (*fsdp, unplanned), (1024 * shard,), (1024,)),
    }
    pieces = (ev.Piece(f"layers.{n}.{path}", "float32", *it) for n in range(LAYERS) for path, it in layer.items())
    yield ev.Sharding("model", tuple(pieces), called=True)
    yield ev.Site(1, (ev.Frame("train.py", 1, "main", "", True),))
    for n in range(LAYERS):
        caused = {"issuer": ev.Issuer.DTENSOR, "module": f"model.layers.{n}.down"}
        yield ev.Call(2 + n, 1, ids[2], "all_reduce", ((8, 4096),), "float32", **caused)
    yield ev.Finished(0)


def write_64_ranks(out):
    for rank, place in enumerate(product(*map(range, SHAPE))):
        with closing(EventWriter(attempts.claim(Path(out), rank, 64, "train.py").events(rank))) as writer:
            for event in _events(rank, place):
                writer.write(event)
