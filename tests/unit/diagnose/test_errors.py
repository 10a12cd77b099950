"""Only a backend's own errors say that a peer was lost."""

import pytest
from made_up import MadeUpJob

from distdebug.recording import events as ev

USER = ev.Frame("train.py", 3, "main", "", True)
RESET = "Connection reset by peer"


def rule_for(kind, message, *library):
    job = MadeUpJob(2)
    job.add(0, ev.Failed(1, ev.Error(kind, message, (USER, *(ev.Frame(file, 1, "f") for file in library)))))
    job.add(1, ev.Finished(1))
    return job.assess().findings[0].rule


@pytest.mark.parametrize(
    "error",
    [
        ("RuntimeError", RESET),
        ("RuntimeError", f"server closed the connection: {RESET}", "psycopg/connection.py"),
        ("DatabaseRuntimeError", RESET),
        ("ConnectionResetError", f"[Errno 104] {RESET}", "socket.py"),
        ("RuntimeError", f"Caught RuntimeError in a thread: {RESET}", "torch/_utils.py"),
    ],
)
def test_the_users_own_connection_is_no_rank(error):
    assert rule_for(*error) == "exception"


@pytest.mark.parametrize(
    "error",
    [
        ("RuntimeError", f"[../third_party/gloo/gloo/transport/tcp/pair.cc:547] Read error [127.0.0.1]:1: {RESET}"),
        ("RuntimeError", RESET, "torch/distributed/distributed_c10d.py"),
        ("DistBackendError", "NCCL error: remote process exited or there was a network error"),
    ],
)
def test_a_backends_error_is_a_lost_peer(error):
    assert rule_for(*error) == "lost-peer"
