"""`job.compare` on live ranks."""

import textwrap

import pytest
from helpers import FSDP, ok
from silent_programs import TRAINING

import distdebug


def test_compare(cells):
    job = cells(3)
    ok(job.run(TRAINING + textwrap.dedent(FSDP) + "model = DDP(net); sharded = fsdp2(nn.Linear(4, 4))"))
    assert list(job.compare("model")) == []
    job.run("net[2].bias.data[1] += 0.25", ranks=2)
    for expression in ("model", "net.state_dict()"):
        (difference,) = comparison = job.compare(expression)
        assert (difference.name, difference.ranks, difference.reference) == ("2.bias", [2], [0, 1])
        assert difference.largest == pytest.approx(0.25)
        assert "1 of 4 values differ" in str(comparison)
        assert "up to 0.25, in 1 of 2 elements" in comparison._repr_html_()
    assert "float32[2] against float32[1]" in str(job.compare("torch.ones(1 + (rank == 1))"))
    assert "NaN against a number" in str(job.compare("torch.tensor([0.0]) / rank"))
    assert "sampled elements" in str(job.compare("torch.full((4_000_000,), rank // 2)"))
    assert "['param_groups'][0]['lr']" in str(job.compare("torch.optim.SGD(net.parameters(), lr=1 + rank)"))
    assert "nothing could be compared between the ranks. Sharded, and so not compared: 2 tensors" in str(
        job.compare("sharded")
    )
    mixed = str(job.compare("[net[0], sharded, torch.empty(2, device='meta'), object()]"))
    assert "agree on the 2 values that could be compared" in mixed
    assert "Not readable, and so not compared: 2 values ([2], [3])" in mixed
    assert [each.name for each in job.compare("{'a': torch.ones(1).numpy() * (rank == 1), 'b': 'x' * 99}")] == ["a"]
    assert "one rank only" in str(job.compare("net", ranks=0))
    with pytest.raises(distdebug.UsageError, match="NameError"):
        job.compare("modle")


@pytest.mark.slow
def test_compare_after_zero_has_loaded_its_state(cells):
    job = cells(2)
    code = """
        from torch.distributed.optim import ZeroRedundancyOptimizer

        net = torch.nn.Linear(2, 2)
        zero = ZeroRedundancyOptimizer(net.parameters(), torch.optim.Adam)
        net(torch.ones(2)).sum().backward()
        zero.step()
        for each in range(2):
            zero.consolidate_state_dict(each)
            state = zero.state_dict() if each == rank else vars().get("state")
        zero.load_state_dict(state)
        None in zero.state.values()
    """
    assert ok(job.run(textwrap.dedent(code))) == {0: True, 1: True}
    comparison = str(job.compare("zero"))
    assert "the ranks agree" in comparison and "Sharded, and so not compared" in comparison
    job.run("zero.param_groups[0]['lr'] = 1", ranks=1)
    assert [each.name for each in job.compare("zero")] == ["['param_groups'][0]['lr']"]
