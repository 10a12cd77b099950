"""Where the ranks of a watched command look for each other in `init_process_group`."""

from distdebug.recording import events as ev
from distdebug.recording.model import Recording

RENUMBER = "make `world_size` the number of processes that are started, and number them from 0."


def waiting(recording: Recording) -> dict[int, ev.RendezvousBegan]:
    """Return the ranks that are inside init_process_group, each with what it was given."""
    return {
        rank.number: it for rank in recording.ranks if (it := rank.run.rendezvous) and not recording.has_ended(rank)
    }


def meeting_point(call: ev.RendezvousBegan) -> str | int:
    """Return what ranks must share in order to meet. A host is left out, because one has many names."""
    return call.address if call.method == "file" else call.port


def absent(call: ev.RendezvousBegan, recording: Recording) -> set[int]:
    """Return the numbers that no process has used at a call's meeting point, with its world size."""
    calls = (other for rank in recording.ranks for other in rank.run.events(ev.RendezvousBegan))
    alike = (it for it in calls if (meeting_point(it), it.world_size) == (meeting_point(call), call.world_size))
    return set(range(min(call.world_size, len(recording.ranks) + 1))) - {it.rank for it in alike}


def where(call: ev.RendezvousBegan) -> str:
    places = {
        "env": f"MASTER_ADDR={call.address} MASTER_PORT={call.port}",
        "tcp": f"tcp://{call.address}:{call.port}",
        "file": f"file://{call.address}",
        "store": "a store of its own",
    }
    return places.get(call.method, f"{call.method}://")
