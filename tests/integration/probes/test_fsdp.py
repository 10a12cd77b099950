"""Recording and stepping FSDP's state machine, in all three libraries."""

import itertools

import pytest
from helpers import CUDA, FSDP, PRELUDE, check, ok, printed

import distdebug

CPU = PRELUDE + "device = 'cpu'; dist.init_process_group('gloo')\n"
LIBRARIES = {
    "FSDP2": (CPU + "from torch.distributed.fsdp import fully_shard as shard\n", None),
    "FSDP1": (CPU + "from torch.distributed.fsdp import FullyShardedDataParallel as shard\n", None),
    "fairscale": (CUDA + "from fairscale.nn import FullyShardedDataParallel as shard\n", 2),
}
MODEL = """
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
wrap = checkpoint_wrapper if "checkpoint" in sys.argv else lambda block: block
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(8, 8).to(device)
        self.layers = nn.ModuleList(shard(wrap(nn.Sequential(nn.Linear(8, 8), nn.Tanh()).to(device))) for _ in range(3))
    def forward(self, x, order=(0, 1, 2)):
        x = self.embed(x)
        for index in order:
            x = self.layers[index](x)
        return x
torch.manual_seed(0)
model = shard(Net())
optimizer = torch.optim.Adam(model.parameters())
torch.manual_seed(1 + rank)
x = torch.randn(4, 8).to(device)
"""
TRAIN = """
for step in range(2):
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
print([(p.to_local() if hasattr(p, "to_local") else p).tolist() for p in model.parameters()])
"""


@pytest.fixture(params=LIBRARIES)
def library(request):
    return request.param


@pytest.fixture
def sharded(script, library):
    prelude, gpus = LIBRARIES[library]
    return lambda body=TRAIN, **options: script(MODEL + body, prelude=prelude, simulate_gpus=gpus, **options)


def history(job, rank=0):
    return [transition for transition in job.fsdp().transitions if transition.rank == rank]


@pytest.mark.parametrize("args", [[], ["checkpoint"]])
def test_stepping_makes_one_transition_at_a_time_and_changes_no_weight(sharded, library, args):
    plain = sharded(args=args)
    ok(plain.wait())
    job = sharded(args=args, pause_on="fsdp")
    assert (job.wait().status, history(job)) == ("paused", [])
    for made in itertools.count(1):
        report = job.step()
        if report.status != "paused":
            break
        assert (len(history(job, 0)), len(history(job, 1)), report.findings) == (made, made, [])
    ok(report)
    assert printed(job, 1).splitlines()[-1] == printed(plain, 1).splitlines()[-1]

    transitions = history(distdebug.load(job.path))
    assert [(t.unit, t.before, t.after) for t in transitions] == [(t.unit, t.before, t.after) for t in history(plain)]
    own = [t for t in transitions if t.unit == "layers.1"]
    backward = ["PRE_BACKWARD", "POST_BACKWARD"] if library == "FSDP2" else ["BACKWARD_PRE", "BACKWARD_POST"]
    assert [t.after for t in own] == ["FORWARD", "IDLE", *backward, "IDLE"] * 2
    assert [t.before for t in own[1:]] == [t.after for t in own[:-1]]
    assert [(t.sharded, t.bytes) for t in own[:2]] == [(False, 144 + 288), (True, 144)]
    assert own[0].collectives == ("FSDP all-gather of layers.1",)
    assert any("layers.1" in t.prefetched for t in transitions) == (library != "fairscale")
    assert any("layers.1" in t.recomputed for t in transitions) == bool(args)


def test_running_until_and_looking_while_paused(sharded):
    job = sharded(pause_on="fsdp")
    assert "layers.1 gathered its full 288 B of parameters for forward" in str(job.until(unit="layers.1"))
    assert job.eval("index") == {0: 1, 1: 1}
    assert {tensor.model for tensor in job.placement()} == {"model"}
    issued = len(job.collectives())
    shards = list(job.shards("layers.1.0.weight"))
    assert [(s.rank, s.full_shape, s.has_gradient) for s in shards] == [(0, (8, 8), False), (1, (8, 8), False)]
    assert sum(shard.local.numel() for shard in shards) == 64
    assert len(job.collectives()) == issued

    job.step(2)
    assert (history(job)[-1].unit, history(job)[-1].after) == ("layers.2", "FORWARD")
    job.until(unit="root", state="IDLE")
    assert "about to issue" in str(job.until("collective"))
    assert "the optimizer has stepped" in str(job.until("optimizer"))
    assert all(shard.has_gradient for shard in job.shards())
    assert "gathered" in str(job.until(unit="layers.0", state="UNSHARDED"))
    for goal in ({"unit": "layers.9"}, {"state": "ASLEEP"}, {"event": "lunch"}, {}):
        with pytest.raises(distdebug.UsageError):
            job.until(**goal)
    ok(job.resume())


def test_a_step_that_needs_a_paused_peer_says_so_and_no_timeout_trips(script):
    prelude = LIBRARIES["FSDP2"][0].replace("'gloo'", "'gloo', timeout=__import__('datetime').timedelta(seconds=1)")
    job = script(MODEL + TRAIN, prelude=prelude, pause_on="fsdp", hang_timeout=0.3)
    assert "Rank 0 waits in all_gather" in str(job.step(ranks=0))
    job.eval("time.sleep(2)", 1)  # longer than both timeouts
    assert "until you step rank 1" in str(job.report())
    assert job.step().status == "paused"
    assert (len(history(job, 0)), len(history(job, 1))) == (1, 1)
    ok(job.resume())


def test_until_the_first_divergence(sharded):
    job = sharded("model(x, (0, 2) if rank else (0, 1, 2))", pause_on="fsdp")
    report = job.until("divergence")
    assert report.status == "paused"
    assert "Rank 1 skipped layers.1, which rank 0 ran. FSDP's units first differ at transition 4" in str(report)
    assert "IDLE, skipped" in str(report)
    assert job.eval("index") == {0: 1, 1: 2}
    check(job.resume(), "hung", "skipped-layer", [1], "rank 1 skipped layers.1", "layers.2: IDLE → FORWARD")
    assert "Hang: rank 1 skipped" in str(job.fsdp())


def test_a_skipped_last_layer_in_a_later_cell_and_goals_that_never_come(cells):
    job = cells()
    ok(job.run(LIBRARIES["FSDP2"][0].replace("; dist.init_process_group('gloo')", "") + MODEL))
    assert job.run("model(x).sum().backward()", pause_on="fsdp").status == "paused"
    assert "finished without reaching a difference" in str(job.until("divergence"))
    job.run("model(x).sum().backward()", pause_on="fsdp")
    job.until(unit="layers.1")
    assert "without reaching FORWARD of layers.0 again" in str(job.until(unit="layers.0", state="FORWARD"))

    earlier = len(history(job))
    job.run("model(x, (0, 1) if rank else (0, 1, 2)).sum().backward()", pause_on="fsdp")
    report = job.until("divergence")
    assert f"Rank 1 skipped layers.2, which rank 0 ran. FSDP's units first differ at transition {earlier + 6}" in str(
        report
    )
    assert (len(history(job, 0)), len(history(job, 1))) == (earlier + 6, earlier + 6)
    job.interrupt()
    can_reset = job.eval("hasattr(model, 'reset_iter_state')")[0]  # torch 2.9 cannot bring a unit back to IDLE
    ending = "was stopped in the middle of its forward" if can_reset else "layers.2 began forward"
    assert ending in str(job.fsdp()).partition("Rank 1")[0]


def test_a_cell_can_pause_and_be_interrupted(cells):
    job = cells()
    ok(job.run(FSDP + "model = fsdp2(nn.Linear(2, 2))"))
    assert job.run("model(torch.ones(2));", pause_on="fsdp").status == "paused"
    with pytest.raises(distdebug.UsageError, match="paused"):
        job.run("1")
    assert job.step().status == "paused"
    assert job.interrupt().status == "interrupted"
    ok(job.run("dist.barrier()"))


def test_the_grid_stays_short_with_a_hundred_units(script):
    body = "model = fsdp2(nn.Sequential(*[fsdp2(nn.Linear(2, 2)) for _ in range(100)]))\nmodel(torch.ones(2))"
    report = script(FSDP + body, pause_on="fsdp").until(unit="50")
    assert "51 to 99" in str(report)
    assert len(str(report).splitlines()) < 15


@pytest.mark.parametrize("before", ["", "model(x).sum().backward()"])
@pytest.mark.parametrize("use", ["nn.functional.linear(x, model.embed.weight)", "model.embed(x)"])
def test_sharded_parameter_used_outside_its_forward(sharded, before, use):
    report = sharded(f"{before}\n{use}  # here").wait()
    check(report, "failed", "sharded-parameter", [0, 1], "`embed.weight`", "the root", "of [8, 8]")


@pytest.mark.parametrize("hidden", [False, True])
def test_the_transition_that_never_came(script, hidden):
    body = """
        from fairscale.nn import checkpoint_wrapper
        def unit(module): return shard(module.cuda(), mixed_precision=True, flatten_parameters=False)
        layers = unit(checkpoint_wrapper(nn.Sequential(nn.Linear(8, 8)))), unit(nn.Linear(8, 8))
        model = unit(nn.Sequential(nn.Embedding(4, 8), *layers))
        try:
            model(torch.tensor([1]).cuda()).float().sum().backward()
        except ValueError:
            if "hidden" not in sys.argv: raise
            raise SystemError("<method 'run_backward'> returned NULL without setting an error") from None
    """
    report = script(body, prelude=LIBRARIES["fairscale"][0], simulate_gpus=2, args=["hidden"] * hidden).wait()
    words = (
        "unit layer 1 is in BACKWARD_PRE",
        "BACKWARD_PRE → BACKWARD_POST never came",
        "which is healthy",
        "recomputed",
    )
    check(report, "failed", "fsdp-state", [0, 1], *words, *["SystemError hides"] * hidden)


MISUSES = {
    "in a forward": (
        "model.embed.register_forward_hook(lambda *_: model.state_dict())\nmodel(x)",
        "the root is in FORWARD",
        "in the middle of the model's forward",
    ),
    "summoned twice": ("with summon(), summon(): pass", "the root is in SUMMON_FULL_PARAMS", "out of the `with`"),
    "summoned forward": ("with summon(): model(x).sum().backward()", "inside `summon_full_params`"),
    "caught": (
        """
def fail(_): raise MemoryError  # here
model.layers[1].register_forward_hook(lambda *args: args[2].register_hook(fail) and None)
try: model(x).sum().backward()
except MemoryError: model.clip_grad_norm_(1.0)""",
        "An earlier backward never finished",
    ),
    "two backwards": ("y = model(x).sum()\ny.backward(retain_graph=True)\ny.backward()", "a second backward"),
    "inner first": ("model.layers[0](x)  # here\nmodel(x)", "before the model that contains it"),
    "autograd.grad": ("torch.autograd.grad(model(x.requires_grad_()).sum(), x)", "call backward() instead"),
}
COMMON_MISUSES = ["summoned twice", "summoned forward", "caught", "two backwards"]


@pytest.mark.parametrize(
    ("library", "misuse"),
    [
        ("FSDP2", "inner first"),
        ("FSDP1", "in a forward"),
        *(pytest.param("FSDP1", it, marks=pytest.mark.slow) for it in (*COMMON_MISUSES, "inner first")),
        *(
            pytest.param("fairscale", it, marks=pytest.mark.slow)
            for it in (*COMMON_MISUSES, "in a forward", "autograd.grad")
        ),
    ],
)
def test_state_assertions_are_explained(sharded, library, misuse):
    body, *words = MISUSES[misuse]
    summon = f"def summon(): return model.summon_full_params({'model' * (library == 'FSDP1')})\n"
    report = sharded(summon + body).wait()
    check(report, "failed", "fsdp-state", [0, 1], *words)
    assert report.notes == []


@pytest.mark.parametrize(
    "library", ["FSDP2", *(pytest.param(it, marks=pytest.mark.slow) for it in ("FSDP1", "fairscale"))]
)
def test_a_unit_whose_output_hides_its_tensors_is_named(sharded):
    body = """
import types
class Boxed(nn.Linear):
    def forward(self, x):
        return types.SimpleNamespace(y=super().forward(x))
class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = shard(Boxed(8, 8).to(device))
    def forward(self, x):
        return self.inner(x).y
def layer(): return shard(nn.Linear(8, 8).to(device))
model = shard(nn.Sequential(layer(), Head(), nn.Linear(8, 8).to(device)))
model(x).sum().backward()  # here"""
    check(sharded(body).wait(), "failed", "fsdp-state", [0, 1], "has not run for 1.inner,", "an object of your own")


@pytest.mark.slow
def test_fsdp2s_sharded_state_assertion_is_traced_to_a_gather_that_failed(script):
    body = """
from unittest import mock
model = shard(nn.Sequential(shard(nn.Linear(4, 4), reshard_after_forward=2)))
try:
    with mock.patch.object(dist, "all_gather_single", side_effect=MemoryError):
        model(torch.ones(4))
except MemoryError:
    model[0].reshard()  # here"""
    report = script(body, prelude=LIBRARIES["FSDP2"][0], nproc=4).wait()
    check(report, "failed", "fsdp-state", [0, 1, 2, 3], "is in SHARDED, where", "An earlier forward never finished")
