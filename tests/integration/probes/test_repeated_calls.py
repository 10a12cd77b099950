"""Ops from one line share what the probe worked out for the first of them, unless an argument differs."""

import textwrap

from helpers import ok

CODE = """
    for size, dtype in [(1, torch.float32), (2, torch.float32), (2, torch.int64)] * 2:
        for op in ("SUM", "MAX"):
            dist.all_reduce(torch.ones(size, dtype=dtype), getattr(dist.ReduceOp, op))
    for root in (0, 1, 0):
        dist.broadcast(torch.ones(1), root)
    for splits in ([[1, 1], [1, 1]], [[2, 0], [0, 2]]):
        dist.all_to_all_single(torch.ones(2), torch.ones(2), splits[rank], splits[rank])
"""


def test_each_op_is_recorded_with_its_own_arguments(cells):
    job = cells(2)
    ok(job.run(textwrap.dedent(CODE)))
    ops = job._session.recording.ranks[0].run.ops
    reductions = [(op.call.shapes, op.call.dtype, op.call.reduce) for op in ops if op.call.op == "all_reduce"]
    forms = [(((1,),), "float32"), (((2,),), "float32"), (((2,),), "int64")]
    assert reductions == [(*form, op) for form in forms for op in ("SUM", "MAX")] * 2
    assert [op.call.root for op in ops if op.call.op == "broadcast"] == [0, 1, 0]
    assert [op.call.sizes for op in ops if op.call.op == "all_to_all"] == [(1, 1), (2, 0)]
    assert len({op.call.id for op in ops}) == 6 + 2 + 2
