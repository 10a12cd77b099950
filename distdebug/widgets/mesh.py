"""The data behind the Mesh tab."""

from dataclasses import asdict, astuple

from distdebug.views.mesh import Mesh, Slice, parts
from distdebug.views.session import Session
from distdebug.widgets.summary import Data

_MOST_TENSORS = 2_000


def mesh(session: Session, _query: Data) -> Data:
    """Return all of the view, so that the page can answer a click while the kernel is busy."""
    grids, groups, tensors, modules = parts(session.view(Mesh))
    # A model's layers are cut in the same few ways, so each way is sent once.
    cuts: dict[tuple[Slice, ...], int] = {}
    rows = [[it.name, it.kind, it.placements, cuts.setdefault(it.slices, len(cuts))] for it in tensors[:_MOST_TENSORS]]
    return {
        "grids": [asdict(grid) for grid in grids],
        "groups": asdict(groups),
        "modules": asdict(modules),
        "tensors": rows,
        "left_out": len(tensors) - len(rows),
        "cuts": [[astuple(each) for each in slices] for slices in cuts],
    }
