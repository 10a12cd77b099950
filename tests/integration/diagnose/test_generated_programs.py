"""Seeded, generated programs: legal ones are quiet, and with one planted fault the right rank is blamed."""

import pytest
from helpers import PRELUDE, ok
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import distdebug

GROUPS = {"None": [0, 1, 2, 3], "everyone": [0, 1, 2, 3], "low": [0, 1, 2], "high": [1, 2, 3]}
SETUP = PRELUDE + "".join(f"{name} = dist.new_group({ranks})\n" for name, ranks in list(GROUPS.items())[1:])
CALLS = {
    "all_reduce": "dist.all_reduce({tensor}, {reduce}, group={group}, async_op=True)",
    "broadcast": "dist.broadcast({tensor}, {root}, group={group}, async_op=True)",
    "reduce": "dist.reduce({tensor}, {root}, {reduce}, group={group}, async_op=True)",
    "all_gather": "dist.all_gather([{tensor} for _ in range({members})], {tensor}, group={group}, async_op=True)",
    "reduce_scatter": "dist.reduce_scatter({tensor}, [{tensor}] * {members}, {reduce}, group={group}, async_op=True)",
    "barrier": "dist.barrier(group={group}, async_op=True)",
}

ops = st.fixed_dictionaries(
    {
        "op": st.sampled_from(list(CALLS)),
        "group": st.sampled_from(list(GROUPS)),
        "size": st.integers(1, 5),
        "dtype": st.sampled_from(["float32", "int64"]),
        "reduce": st.sampled_from(["SUM", "MAX"]),
        "root": st.sampled_from([1, 2]),
    }
)
transfers = st.lists(st.permutations(range(4)).map(lambda ranks: ranks[:2]), max_size=2)
phases = st.lists(st.tuples(st.lists(ops, min_size=1, max_size=4), transfers), min_size=1, max_size=4)


def call(op):
    tensor = f"torch.ones({op['size']}, dtype=torch.{op['dtype']})"
    fields = {**op, "tensor": tensor, "reduce": f"dist.ReduceOp.{op['reduce']}", "members": len(GROUPS[op["group"]])}
    return CALLS[op["op"]].format(**fields)


def program(phases, random, fault=None):
    """In each phase, a rank starts its ops in an order that only each group has to share, then waits for all."""
    lines = []
    for rank in range(4):
        lines += [f"if rank == {rank}:", "    pass"]
        for phase, (collectives, pairs) in enumerate(phases):
            queues = {group: [] for group in GROUPS}
            for index, op in enumerate(collectives):
                planted = fault[1] if fault and fault[0] == (rank, phase, index) else [op]
                queues[op["group"]] += [call(each) for each in planted] * (rank in GROUPS[op["group"]])
            for tag, (source, destination) in enumerate(pairs):
                ends = {source: f"isend(torch.ones(2), {destination}", destination: f"irecv(torch.ones(2), {source}"}
                queues[tag] = [f"dist.{ends[rank]}, tag={tag})"] if rank in ends else []
            order = [name for name, queue in queues.items() for _ in queue]
            random.shuffle(order)
            lines += [f"    work{n} = {queues[name].pop(0)}" for n, name in enumerate(order)]
            lines += ["    time.sleep(0.2)"] * (random.random() < 0.1)
            lines += [f"    work{n}.wait()" for n in random.sample(range(len(order)), len(order))]
    return "\n".join(lines)


def faults(op):
    """Ways for one rank to get an op wrong."""
    wrong = [[{**op, "op": "all_reduce" if op["op"] == "barrier" else "barrier"}]]
    if op["op"] != "barrier":
        wrong += [[{**op, "size": op["size"] + 1}], [{**op, "dtype": "float64"}]]
    if "{reduce}" in CALLS[op["op"]]:
        wrong.append([{**op, "reduce": "MIN"}])
    if "{root}" in CALLS[op["op"]]:
        wrong.append([{**op, "root": 3 - op["root"]}])
    return [*wrong, [], [{**op, "op": "all_reduce", "size": 9}, op]]


def check_programs(examples):
    with distdebug.start(4) as job:
        ok(job.run(SETUP))

        @settings(
            max_examples=examples,
            derandomize=True,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(phases, st.randoms(use_true_random=False), st.data())
        def check(phases, random, data):
            ok(job.run(program(phases, random)))
            phase = data.draw(st.integers(0, len(phases) - 1))
            index = data.draw(st.integers(0, len(phases[phase][0]) - 1))
            op = phases[phase][0][index]
            culprit = data.draw(st.sampled_from(GROUPS[op["group"]]))
            planted = data.draw(st.sampled_from(faults(op)))
            report = job.run(program(phases, random, ((culprit, phase, index), planted)))
            assert report.status == "hung", report
            blamed = report.findings[0]
            # A skipped op can leave its rank in a cycle with those that wait for it, and a cycle is blamed whole.
            assert blamed.ranks == [culprit] or (blamed.family == "deadlock" and culprit in blamed.ranks), report

        check()


def test_generated_programs():
    check_programs(10)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_many_generated_programs():
    check_programs(150)
