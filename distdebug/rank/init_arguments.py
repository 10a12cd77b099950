"""Works out where a call of `init_process_group` will look for the other ranks, in the way that torch does."""

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, urlparse

from distdebug.recording import events as ev
from distdebug.text.words import printable


def rendezvous_of(given: Mapping[str, Any]) -> ev.RendezvousBegan | None:
    """Describe the call from its arguments. None if it meets nobody, or if torch is going to refuse it."""
    try:
        url = urlparse(given.get("init_method") or "env://")
        method = "store" if given.get("store") is not None else url.scheme
        env: Mapping[str, str] = os.environ if method == "env" else {}
        query = dict(parse_qsl(url.query))
        rank, world_size = (
            int(given[name] if given.get(name, -1) not in (-1, None) else query.get(name) or env[name.upper()])
            for name in ("rank", "world_size")
        )
        address, port = {"file": (url.path, 0), "tcp": (url.hostname or "", url.port or 0)}.get(method, ("", 0))
        if method == "env":
            address, port = env["MASTER_ADDR"], int(env["MASTER_PORT"])
    except (KeyError, ValueError, TypeError, AttributeError):
        return None
    if str(given.get("backend")) in ("fake", "mpi") or rank < 0 or world_size < 1:
        return None
    return ev.RendezvousBegan(0, printable(method), printable(address), port, rank, world_size)
