"""How a rank notices that its file no longer reaches the launcher."""

import math
import os
from unittest import mock

import pytest

from distdebug.rank.unwritten import RelayingWriter
from distdebug.recording import events as ev
from distdebug.recording import folder

EVENT = ev.Notice("a line")


@pytest.fixture
def recording():
    return folder.create("out", 1, "train.py")


@pytest.mark.parametrize("lose", [os.unlink, lambda path: os.truncate(path, 0)], ids=["deleted", "emptied"])
def test_events_are_relayed_once_the_file_is_lost(recording, lose):
    writer = RelayingWriter(recording, 0, math.inf, (relayed := []).append)
    writer.write(ev.RunBegan())
    writer.check_file()
    lose(recording.events(0))
    writer.check_file()
    writer.write(EVENT)
    assert relayed == [EVENT] and recording.full(0).exists()


def test_a_check_that_another_thread_overtakes_finds_no_loss(recording):
    writer = RelayingWriter(recording, 0, math.inf, (relayed := []).append)
    fstat = os.fstat

    def overtaken(fd):
        stale = fstat(fd)
        with mock.patch("os.fstat", fstat):
            writer.write(EVENT)
            writer.check_file()
        return stale

    with mock.patch("os.fstat", overtaken):
        writer.check_file()
    writer.write(EVENT)
    assert not relayed and not recording.full(0).exists()


def test_a_new_segment_that_gets_an_old_ones_inode_is_no_loss(recording):
    writer = RelayingWriter(recording, 0, 16_000, (relayed := []).append)
    fstat = os.fstat
    with mock.patch("os.fstat", lambda fd: os.stat_result((0, 1, *fstat(fd)[2:]))):
        for _ in range(50):
            writer.write(EVENT)
            writer.check_file()
    writer.close()
    assert not relayed and recording.events(0).with_suffix(".jsonl.1").exists()
