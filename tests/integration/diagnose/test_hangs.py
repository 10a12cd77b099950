"""Each kind of hang, in a real job. Lines that end in `# here` must be among the finding's first locations."""

import textwrap

import pytest
from helpers import FSDP, PRELUDE, check

MODEL = """\
model = DDP(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2) if os.environ.get("NORM") else nn.ReLU()))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x = torch.rand(4, 2)
"""


def with_model(body, before=MODEL):
    return before + textwrap.dedent(body)


@pytest.mark.parametrize(
    ("call", "rule", "words"),
    [
        ("all_reduce(torch.ones(3 if odd else 4))", "different-shape", "float32[3]"),
        ("broadcast(torch.ones(3 if odd else 4), 0)", "different-shape", "float32[3]"),
        ("all_reduce(torch.ones(4, dtype=torch.int32 if odd else None))", "different-dtype", "int32"),
        ("all_reduce(torch.ones(4), dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM)", "different-reduce-op", "MAX"),
        ("broadcast(torch.ones(4), src=int(odd))", "different-root", "src=1"),
        ("gather(torch.ones(1 + odd), None if rank else [torch.ones(1)] * 3)", "different-shape", "float32[2]"),
        ("reduce_scatter(torch.ones(1 + odd), [torch.ones(1 + odd)] * 3)", "different-shape", "reduce_scatter"),
        (
            "all_to_all_single(torch.ones(3 + 2 * odd), torch.ones(3), [1 + odd, 1, 1 + odd])",
            "different-shape",
            "rank 1 expects 2",
        ),
        ("barrier() if odd else dist.all_reduce(torch.ones(1))", "different-op", "called barrier"),
    ],
)
def test_a_mismatch_holds_the_ranks_alive(script, call, rule, words):
    job = script(f"odd = rank == 1\ndist.barrier()\ndist.{call}  # here\nprint('went on')\ndist.barrier()", 3)
    check(job.wait(), "hung", rule, [1], words)
    assert job.eval("odd") == {0: False, 1: True, 2: False}
    assert "went on" not in job.logs(1)


def test_in_a_tie_both_sides_are_blamed(script):
    check(script("dist.all_reduce(torch.ones(1 + rank))").wait(), "hung", "different-shape", [0, 1])


def test_shapes_that_differ_in_a_loop_over_a_mapping_are_put_down_to_its_order(script):
    report = script("""
        sizes = [1, 2] if rank else [2, 1]
        for tensor in {size: torch.ones(size) for size in sizes}.values():
            dist.all_reduce(tensor)  # here
    """).wait()
    check(report, "hung", "different-shape", [0, 1], "sorted(...)")


def test_a_side_that_took_an_else_is_said_to(script):
    report = script("""
        groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
        if rank == 0:
            dist.barrier(groups[0])
        if rank == 5:
            pass
        else:
            dist.all_reduce(torch.ones(1), group=groups[1])
    """).wait()
    check(report, "hung", "wait-cycle", [0, 1], "Rank 1 came through the `else` of `if rank == 5:`")


def test_send_larger_than_its_recv(script):
    report = script("""
        if rank: dist.send(torch.ones(9), 0)  # here
        else: dist.recv(torch.ones(2), 1)  # here
    """).wait()
    check(report, "hung", "different-shape", [0, 1], "sends float32[9]")


def test_rank_that_finished_early_and_destroyed_its_group(script):
    report = script(
        """
        def main():
            if rank == 2: return
            dist.barrier()  # here
        main()
        dist.destroy_process_group()
        """,
        3,
    ).wait()
    check(report, "hung", "conditional-collective", [2], "`if rank == 2: return`", "Rank 2 finished")


def test_collective_under_a_rank_test(script):
    report = script(
        """
        if rank == 0:  # here
            dist.all_reduce(torch.ones(1))  # here
        dist.barrier()  # here
        """,
        3,
    ).wait()
    check(report, "hung", "conditional-collective", [0], "`if rank == 0:")


def test_collective_in_a_cell_for_some_ranks(cells):
    check(cells(3).run("dist.barrier()", ranks=[0, 1]), "hung", "ranks-left-out", [0, 1], "did not run this cell")


@pytest.mark.parametrize("epochs", [1, 3])
def test_uneven_batches(script, epochs):
    body = f"""
        for epoch in range({epochs}):
            for batch in DataLoader(torch.rand(5 if rank == 2 else 4, 2)):  # here
                model(batch).sum().backward()  # here
                optimizer.step()
        dist.barrier()  # here
    """
    words = ("rank 2 ran one batch more than ranks 0-1", "DDP gradients", "forward of `model`", "model.join()")
    check(script(with_model(body), 3).wait(), "hung", "uneven-batches", [2], *words)


def test_uneven_validation_loader_is_not_taken_for_the_reason(script):
    body = """
        for batch in DataLoader(torch.rand(2 + (rank == 1), 2)):
            model.module(batch)
        if rank == 1:
            dist.barrier()
    """
    check(script(with_model(body), 3).wait(), "hung", "conditional-collective", [1])


def test_early_break(script):
    body = """
        for step in range(5):
            model(x).sum().backward()  # here
            if step == 2 and rank == 1:  # here
                break
        dist.barrier()
    """
    check(script(with_model(body), 3).wait(), "hung", "early-break", [1])


def test_early_break_on_the_rank_that_evaluates(script):
    body = """
        for step in range(5):
            model(x).sum().backward()  # here
            if rank == 1:
                with torch.no_grad():
                    model(x)
            if step == 2 and rank == 1:  # here
                break
    """
    check(script(with_model(body), 3).wait(), "hung", "early-break", [1])


def test_skipped_iteration(script):
    body = """
        for step in range(5):
            if step == 2 and rank == 1:  # here
                continue
            model(x).sum().backward()  # here
    """
    check(script(with_model(body), 3).wait(), "hung", "skipped-iteration", [1])


def test_forward_on_one_rank(script):
    body = """
        model(x).sum().backward()
        if rank == 0:
            with torch.no_grad():
                model(x)  # here
        dist.barrier()
    """
    report = script(with_model(body), 3, env={"NORM": 1}).wait()
    check(report, "hung", "lone-forward", [0], "DDP buffer broadcast", "`model.module`")


def test_no_sync_out_of_step(script):
    body = """
        import contextlib
        for step in range(4):
            with model.no_sync() if step % 2 == 0 or (rank, step) == (1, 3) else contextlib.nullcontext():
                model(x).sum().backward()  # here
        dist.barrier()
    """
    check(script(with_model(body), 3).wait(), "hung", "no-sync-out-of-step", [1])


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("model(x[:, : 1 if bad else 2]).sum().backward()", "mat1 and mat2"),
        ("1 / (not bad); model(x).sum().backward()", "perhaps"),
    ],
)
def test_swallowed_exception(script, statement, words):
    body = f"""
        for step in range(4):
            bad = (rank, step) == (1, 2)
            try:
                {statement}  # here
            except Exception:  # here
                pass
        dist.barrier()
    """
    check(script(with_model(body), 3).wait(), "hung", "swallowed-exception", [1], words)


def test_unused_parameter_in_the_last_step(script):
    report = script(
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.trunk, self.head = nn.Linear(2, 2), nn.Linear(2, 2, bias=False)
            def forward(self, x): return self.trunk(x) if rank == 1 else self.head(self.trunk(x))
        model = DDP(Net())
        model(torch.ones(2)).sum().backward()  # here
        dist.barrier()
        """,
        3,
    ).wait()
    check(report, "hung", "unused-parameters", [1], "head.weight")


def test_the_first_parting_is_shown_when_the_hang_comes_later(script):
    report = script(
        """
        for step in range(4):
            dist.all_reduce(torch.ones(1))  # here
            if (rank, step) != (1, 1):
                dist.all_reduce(torch.ones(1))  # here
        """,
        3,
    ).wait()
    check(report, "hung", report.findings[0].rule, [1], "first parted earlier", "all_reduce #4")


@pytest.mark.parametrize("shard", ["fsdp1", "fsdp2"])
class TestFSDP:
    def model(self, shard):
        return FSDP + textwrap.dedent(f"""
            class Net(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.layers = nn.ModuleList({shard}(nn.Linear(6, 6)) for _ in range(3))
                def forward(self, x, skip=None):
                    for index, layer in enumerate(self.layers):
                        if index != skip:
                            x = layer(x)
                    return x
            model, x = {shard}(Net()), torch.ones(6)
            model(x).sum().backward()
            """)

    def test_unequal_generation_lengths(self, script, shard):
        body = """
            with torch.no_grad():
                for _ in range(2 if rank == 1 else 4):  # here
                    x = model(x)  # here
            dist.barrier()
        """
        report = script(with_model(body, self.model(shard)), 3).wait()
        check(report, "hung", "uneven-generation", [1], "FSDP all-gather of layers.0")

    def test_skipped_layer_of_the_same_size(self, script, shard):
        report = script(self.model(shard) + "model(x, 1 if rank == 2 else None).sum().backward()", 3).wait()
        check(report, "hung", "skipped-layer", [2], "layers.1", "layers.2")

    def test_state_dict_on_one_rank(self, script, shard):
        body = """
            from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
            if rank == 0:  # here
                get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))  # here
            dist.barrier()
        """
        check(script(with_model(body, self.model(shard)), 3).wait(), "hung", "lone-state-dict", [0])


def test_dtensor_collective_on_one_rank(script):
    body = """
        from torch.distributed.tensor import DTensor, Partial, Shard
        partial = DTensor.from_local(torch.ones(6), mesh, [Partial()])
        partial.redistribute(mesh, [Shard(0)]).to_local() + 1
        if rank == 0:
            partial.redistribute(mesh, [Shard(0)]).to_local() + 1  # here
    """
    check(
        script(with_model(body, FSDP), 3).wait(), "hung", "conditional-collective", [0], "reduce_scatter #2", "DTensor"
    )


@pytest.mark.parametrize(
    "layers", ["nn.Linear(2, 3 if rank == 1 else 2)", "*[nn.Linear(2, 2) for _ in range(1 + (rank == 1))]"]
)
def test_different_models(script, layers):
    report = script(f"model = DDP(nn.Sequential({layers}))  # here\ndist.barrier()", 3).wait()
    check(report, report.status, "different-models", [1], ".weight")


@pytest.mark.parametrize(
    ("body", "culprits"),
    [
        ("if rank < 2:\n    dist.new_group([0, 1])  # here\ndist.new_group()", [2]),
        ("if rank != 1:\n    dist.new_group()  # here\ndist.barrier()", [1]),
        ("for pair in [[0, 1], [1, 2]][:: -1 if rank == 2 else 1]:\n    dist.new_group(pair)  # here", [2]),
    ],
)
def test_group_not_created_everywhere(script, body, culprits):
    check(script(body, 3).wait(), "hung", "group-creation", culprits)


@pytest.mark.parametrize(
    ("body", "culprits", "words"),
    [
        ("if rank != 2:\n    dist.init_process_group('gloo')  # here", [2], "never called"),
        ("dist.init_process_group('gloo', rank=rank, world_size=4)  # here", [0, 1, 2], "told of 4 ranks"),
        ("dist.init_process_group('gloo', rank=min(rank, 1), world_size=3)  # here", [2], "another rank's number"),
    ],
)
def test_rendezvous(script, body, culprits, words):
    check(script(body, 3, prelude=PRELUDE).wait(), "hung", "rendezvous", culprits, words)


def test_ring_of_blocking_sends_and_a_bystander(script):
    report = script(
        """
        if rank < 3:
            dist.send(torch.ones(1), (rank + 1) % 3)  # here
            dist.recv(torch.ones(1), (rank - 1) % 3)
        dist.barrier()
        """,
        4,
    ).wait()
    check(report, "hung", "wait-cycle", [0, 1, 2], "rank 0 → rank 1 → rank 2 → rank 0", "Rank 3 is only waiting")
    assert report.findings[0].family == "deadlock"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("for group in [dist.new_group(), dist.new_group()][:: 1 - 2 * rank]:\n    dist.barrier(group)", "same order"),
        ("dist.send(torch.ones(1), 0, tag=1) if rank else dist.recv(torch.ones(1), 1, tag=2)", "tags 1, 2"),
        ("dist.recv(torch.ones(1))", "irecv"),
        (
            "dist.irecv(torch.ones(1), 0).wait() if rank else dist.barrier(async_op=True).get_future().wait()",
            "transfer",
        ),
    ],
)
def test_wait_cycles(script, body, words):
    check(script(body + "  # here").wait(), "hung", "wait-cycle", [0, 1], words)


def test_keys_in_a_different_order_are_a_warning(script):
    report = script(
        """
        def mean(value):
            dist.all_reduce(value)
            return value / world
        metrics = {name: torch.ones(1) for name in ["loss", "accuracy"][:: -1 if rank == 1 else 1]}
        {name: mean(value) for name, value in metrics.items()}  # here
        """,
        3,
    ).wait()
    assert check(report, "ok", "different-keys", [1], "name='accuracy'").severity == "warning"


def test_leaving_a_shared_line_is_a_warning(script):
    report = script(
        """
        for step in range(3):
            hits, misses, found = torch.ones(1), torch.ones(1), (rank, step) != (1, 2)
            if found:
                dist.all_reduce(hits)  # here
            if not found:
                dist.all_reduce(misses)  # here
        """,
        3,
    ).wait()
    check(report, "ok", "different-lines", [1])


def test_transposed_shapes_are_a_warning(script):
    check(script("dist.all_reduce(torch.ones((2, 3) if rank else (3, 2)))", 3).wait(), "ok", "different-shape", [0])


def test_async_collective_that_nobody_joins_is_a_warning(script):
    check(script("if rank == 1: dist.barrier(async_op=True)  # here", 3).wait(), "ok", "never-matched", [1])
