"""Pipes by whose closing a child learns that the launcher has ended, for whatever reason."""

import os
import weakref
from multiprocessing import Pipe
from multiprocessing.connection import Connection

_lifelines: "weakref.WeakSet[Connection]" = weakref.WeakSet()


def _drop_lifelines() -> None:
    """Close the lifelines in a fork of the notebook, which would keep the ranks alive after the notebook has died."""
    for lifeline in list(_lifelines):
        lifeline.close()


os.register_at_fork(after_in_child=_drop_lifelines)


def new_lifeline() -> "tuple[Connection, Connection]":
    """Return a child's end of a pipe, and the launcher's, which no fork of the launcher keeps open."""
    theirs, ours = Pipe(duplex=False)
    _lifelines.add(ours)
    return theirs, ours
