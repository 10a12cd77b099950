"""Jobs that finish but are wrong, and the correct ones that look like them."""

import pytest
from helpers import CUDA, check, eventually, ok
from silent_programs import BUGS, CORRECT, TRAINING, WRAPPED

import distdebug


@pytest.mark.parametrize("name", BUGS)
def test_bug(script, name):
    rule, ranks, words, body = BUGS[name]
    report = script(TRAINING + body, 3).wait()
    assert check(report, "ok", rule, ranks, words).family == "silent"
    assert (len(report.findings), report.notes) == (1, []), report


@pytest.mark.parametrize("name", CORRECT)
def test_correct_program(script, name):
    report = script(TRAINING + CORRECT[name], 3).wait()
    ok(report)
    assert report.notes == []


def test_the_switch(script):
    late_edit = TRAINING + WRAPPED + "train(13)\nif rank: net[0].bias.data += 1\ntrain(3)"
    assert "before the 16th step (it was equal after the 12th)" in str(script(late_edit).wait())
    assert "before the 14th step" in str(script(late_edit, silent_checks="every-step").wait())
    ok(script(late_edit, silent_checks="off").wait())
    with pytest.raises(distdebug.UsageError, match="'every-step'"):
        script(late_edit, silent_checks=True)


def test_checks_add_no_collectives_and_draw_no_random_numbers(script):
    def outcome(setting):
        job = script(
            TRAINING + WRAPPED + "train(); print(torch.rand(1), net[0].weight.tolist())", silent_checks=setting
        )
        ok(job.wait())
        return [(op.op, op.shapes) for op in job.collectives() if op.rank == 0], job.logs(0)

    assert outcome("off") == outcome("every-step")


def test_a_finding_shows_while_the_job_still_runs(script):
    job = script(TRAINING + WRAPPED + "step(net(batch()).sum()); time.sleep(600)")
    assert eventually(lambda: job.report().findings)[0].rule == "forward-bypasses-ddp"
    assert job.report().status == "running"


def test_on_simulated_gpus(script):
    body = WRAPPED + "step(net(batch().to(device)).sum())  # here"
    check(
        script(TRAINING + "net.to(device)\n" + body, prelude=CUDA, simulate_gpus=2).wait(),
        "ok",
        "forward-bypasses-ddp",
        [0, 1],
    )


def test_a_gradient_that_is_left_out_of_a_reduction_by_hand(script):
    body = """optimizer = sgd(net); net(batch()).square().sum().backward()
for layer in net[::2]: dist.all_reduce(layer.weight.grad)
optimizer.step()"""
    check(script(TRAINING + body).wait(), "ok", "outside-ddp", [0, 1], "`0.bias`")
