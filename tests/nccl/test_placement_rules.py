"""torch's own answers to the table that the simulator is held to. Devices are checked on the host, so all but a few
of the answers need no real GPU."""

import re

import pytest
from gpu import GPUS, ON_STANDIN
from helpers import ok
from placement_rules import NEED_REAL_GPUS, RULES, TWO_GPUS

import distdebug


@pytest.fixture(scope="module")
def rank(tmp_path_factory):
    with distdebug.start(1, backend="gloo", silent_checks="off", out=tmp_path_factory.mktemp("run")) as job:
        ok(job.run(f"import placement_rules, torch; torch.backends.cudnn.enabled = {not ON_STANDIN}"))
        yield job


@pytest.mark.parametrize("expression", RULES)
def test_placement_rule(rank, expression):
    if expression in TWO_GPUS and GPUS < 2:
        pytest.skip("needs two GPUs")
    if expression in NEED_REAL_GPUS and ON_STANDIN:
        pytest.skip("needs a real GPU")
    assert re.match(RULES[expression], rank.run(f"placement_rules.outcome({expression!r})").results[0], re.DOTALL)
