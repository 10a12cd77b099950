"""Shared memory in which each rank posts the signature of its next op, and sees whether a peer disagrees.

Nobody waits for anybody: a handshake would deadlock legal programs that use async ops. Whoever comes first
issues its op, which cannot complete alone, and a later rank that disagrees does not.

It is a hash table with a column for each rank. A cell holds 48 bits of a term's key and 16 of its value.
A collision can hide a mismatch, which the diagnosis still finds; inventing one takes a 62-bit match.
"""

import mmap
import os
import sys
from hashlib import blake2b

from distdebug.probes.base import Context
from distdebug.recording.events import Notice

_ROWS = 1 << 14
_VALUE_MASK = (1 << 16) - 1
_SIZE_MASK = (1 << 44) - 1
_NO_ROOM = (
    "There is no room in the temporary folder, so an op that differs from its peers' is issued and not held back."
)

Term = tuple[int, int]
"""The digests of a term's name and of this rank's value for it."""


def digest(value: object) -> int:
    """Unlike `hash`, this is the same in every process."""
    return int.from_bytes(blake2b(repr(value).encode(), digest_size=7).digest(), "little")


def _allocate(fd: int, length: int) -> None:
    if sys.platform == "linux":  # a write to a hole that the disk cannot fill would be a SIGBUS
        os.posix_fallocate(fd, 0, length)
    else:
        os.ftruncate(fd, length)


class SharedSignatures:
    def __init__(self, context: Context) -> None:
        """A rank that distdebug did not launch has a table of its own, and so never sees a conflict."""
        fd = context.settings.signatures_fd
        self._rank, self._nproc = (0, 1) if fd is None else (context.recorder.rank, context.settings.nproc)
        length = _ROWS * self._nproc * 8
        if fd is not None:
            try:
                _allocate(fd, length)
            except OSError:  # a full disk must not stop the job
                context.recorder.write(Notice(_NO_ROOM))
                fd = None
        self._cells = memoryview(mmap.mmap(-1 if fd is None else fd, length)).cast("Q")

    def post(self, terms: list[Term], seq: int) -> list[tuple[int, int]]:
        posted = []
        for name, value in terms if self._nproc > 1 else ():
            key = hash((name, seq)) & (2**64 - 1)  # hashes of ints are not salted
            row, cell = key % _ROWS * self._nproc, key & ~_VALUE_MASK | value & _VALUE_MASK
            self._cells[row + self._rank] = cell
            posted.append((row, cell))
        return posted

    def post_size(self, name: int, seq: int, size: int) -> None:
        """Post the size of a transfer in full, before its terms. Only an end that sees a conflict reads it."""
        row, tag = self._size_cell(name, seq)
        self._cells[row + self._rank] = tag | size & _SIZE_MASK

    def size_of(self, peer: int, name: int, seq: int) -> int | None:
        row, tag = self._size_cell(name, seq)
        cell = self._cells[row + peer]
        return cell & _SIZE_MASK if cell & ~_SIZE_MASK == tag else None

    def _size_cell(self, name: int, seq: int) -> tuple[int, int]:
        key = hash((name, seq)) & (2**64 - 1)
        return (key + 1) % _ROWS * self._nproc, key & ~_SIZE_MASK  # the row after its term's

    def is_complete(self, posted: list[tuple[int, int]]) -> bool:
        """Whether every rank has posted these terms, with whatever values."""
        return all(
            other ^ cell <= _VALUE_MASK for row, cell in posted for other in self._cells[row : row + self._nproc]
        )

    def conflict(self, posted: list[tuple[int, int]]) -> bool:
        """Call this after a system call, whose fence makes one of two racing ranks see the other."""
        for row, cell in posted:
            for other in self._cells[row : row + self._nproc]:
                if 0 < other ^ cell <= _VALUE_MASK:
                    return True
        return False
