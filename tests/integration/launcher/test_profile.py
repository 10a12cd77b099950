"""Profiling ranks while they run."""

from xml.etree import ElementTree

import pytest
from helpers import eventually

from distdebug.errors import UsageError


def test_profile_finds_each_ranks_own_line(cells):
    job = cells()
    job.run("def spin():\n while True: pass\ndef nap():\n while True: time.sleep(1)")
    job.run("print('begun', flush=True); (spin, nap)[rank]()", timeout=0)
    eventually(lambda: all("begun" in job.logs(rank) for rank in range(2)))
    profile = job.profile(1)
    for rank, code in enumerate(("while True: pass", "while True: time.sleep(1)")):
        assert code in str(profile).split("\n\n")[rank]
        assert code in "".join(ElementTree.fromstring(profile.svg(rank)).itertext())
    job.close()
    with pytest.raises(UsageError, match="ended"):
        job.profile(1)
