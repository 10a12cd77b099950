"""What watching a job costs it: memory, polling, kernels and time."""

import re

from gpu import GPUS, ON_STANDIN, PATIENCE, needs_standin, passes_under_torchrun, verdict
from helpers import ok


def test_a_tensor_is_freed_once_its_op_has_been_waited_for(script):
    body = """
        dist.init_process_group("nccl")
        total()
        held = []
        for _ in range(5):
            x = gpu(1, 2**20)
            dist.all_reduce(x, async_op=True).wait()
            torch.cuda.synchronize()
            del x
            held.append(torch.cuda.memory_allocated())
        # A look at the stack keeps a frame's variables for a moment, so any one reading may be high.
        assert min(held) == 0, f"{held} bytes are still allocated"
        dist.destroy_process_group()
    """
    passes_under_torchrun(body)
    ok(verdict(script(body)))


@needs_standin
def test_polling_does_not_grow_with_the_pending_ops(cells):
    code = """
x, queries = gpu(0), ctypes.CDLL(None).standin_event_queries
if rank == 1:
    wait_for("measured")
before = queries()
for _ in range(300):
    dist.all_reduce(x)
issued = queries()
time.sleep(1)  # the span over which idle polling is counted
idle = queries()
signal("measured")
x.item()
issued - before, idle - issued
"""
    while_issuing, in_a_second = ok(cells().run(code, timeout=3 * PATIENCE))[0]
    assert while_issuing < 5 * 300 and in_a_second < 300


STEP = """
model = DDP(nn.Sequential(*(nn.Linear(256, 256) for _ in range(50))).to(device))
optimizer, x = torch.optim.AdamW(model.parameters()), torch.ones(64, 256).to(device)

def step():
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
COUNT_ON_STANDIN = """
def launches():
    standin = ctypes.CDLL(None)
    before = standin.standin_kernel_launches() + standin.standin_copies()
    step()
    return standin.standin_kernel_launches() + standin.standin_copies() - before
"""
COUNT_ON_GPU = """
def launches():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())
"""


def test_the_silent_checks_add_a_handful_of_kernels_and_copies_to_a_step(cells):
    def launches(silent_checks):
        with cells(STEP + (COUNT_ON_STANDIN if ON_STANDIN else COUNT_ON_GPU), silent_checks=silent_checks) as job:
            return job.run("[launches() for _ in range(23)]", timeout=120).results[0]

    added = [checked - unchecked for checked, unchecked in zip(launches("sampled"), launches("off"), strict=True)]
    assert 0 < added[2] < 100  # with a fingerprint too, but still fewer than the model has tensors
    assert 0 < max(added[17:]) <= 40  # steps 17 to 23 get no fingerprint


TIME_STEPS = """
def milliseconds(steps):
    started = time.perf_counter()
    for _ in range(steps):
        step()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - started) / steps

milliseconds(STEPS // 4)
print(f"step: {milliseconds(STEPS):.2f} ms")
dist.destroy_process_group()
"""


def test_step_overhead_is_measured(script, capsys):
    """Printed and not asserted, since a shared machine's speed varies by more than the overhead."""
    steps = 8 if ON_STANDIN else 200  # the stand-in's times say little: it only shows that the measuring works
    body = f"STEPS = {steps}; dist.init_process_group('nccl')\n{STEP}{TIME_STEPS}"
    nproc = min(GPUS, 2)  # ranks that share a GPU would measure its time slices
    outputs = {"torchrun": passes_under_torchrun(body, nproc)}
    for checks in ("off", "sampled"):
        with script(body, nproc, silent_checks=checks) as job:
            assert job.wait(60).status == "ok", job.report()
            outputs[f"distdebug, silent checks {checks}"] = job.logs(0)
    times = {name: float(re.search(r"step: (\S+) ms", output)[1]) for name, output in outputs.items()}
    with capsys.disabled():
        print(f"\nA DDP step with nproc={nproc}, on {'the stand-in (host time only)' if ON_STANDIN else 'real GPUs'}:")
        for name, time in times.items():
            print(f"  {name:34} {time:7.2f} ms  {time / times['torchrun'] - 1:+.0%}")
