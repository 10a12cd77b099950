"""Carries a command over a rank's control channel, followed by the file descriptor of each Connection in it."""

import errno
import io
import pickle
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

_RETRY_AFTER = 0.01


class _Sender(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.descriptors: list[int] = []

    def persistent_id(self, value: Any) -> str | None:
        if type(value) is not Connection:
            return None
        self.descriptors.append(value.fileno())
        return "descriptor"


class _Receiver(pickle.Unpickler):
    def __init__(self, control: Connection) -> None:
        super().__init__(io.BytesIO(control.recv_bytes()))
        self._control = control

    def persistent_load(self, _token: Any) -> Connection | None:
        """Take the next descriptor. There is none if the rank has run out of them, which `Handles` reports."""
        with _socket_of(self._control) as carrier:
            _, fds, _, _ = socket.recv_fds(carrier, 1, 1)
        return Connection(fds[0]) if fds else None


def send(control: Connection, message: Any) -> None:
    file = io.BytesIO()
    sender = _Sender(file)
    sender.dump(message)
    control.send_bytes(file.getbuffer())
    for fd in sender.descriptors:
        _send_descriptor(control, fd)


def receive(control: Connection) -> Any:
    return _Receiver(control).load()


def _send_descriptor(control: Connection, fd: int) -> None:
    with _socket_of(control) as carrier:
        while True:
            try:
                socket.send_fds(carrier, [b"."], [fd])
                return
            except OSError as error:
                # Linux limits the descriptors in flight, and ranks that are still starting have not taken theirs.
                if error.errno != errno.ETOOMANYREFS:
                    raise
                time.sleep(_RETRY_AFTER)


@contextmanager
def _socket_of(control: Connection) -> Iterator[socket.socket]:
    carrier = socket.socket(fileno=control.fileno())
    try:
        carrier.setblocking(True)  # whatever the user gave to setdefaulttimeout
        yield carrier
    finally:
        carrier.detach()
