"""`verify` on one script with a switch for each way to train, each trap and each bug."""

import re

import pytest
from helpers import SUPPORT, agrees

import distdebug

SCRIPT = SUPPORT / "training_switches.py"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def verify(switches, nproc=2):
    switches = switches.split()
    return distdebug.verify(SCRIPT, nproc, args=switches, **({"simulate_gpus": nproc} if "gpus" in switches else {}))


def blamed(switches):
    """The lines whose comments name one of these switches."""
    lines = enumerate(SCRIPT.read_text().splitlines(), 1)
    return {number for number, line in lines if set(line.partition("  # ")[2].split()) & set(switches.split())}


@pytest.mark.parametrize(
    "switches",
    [
        "accumulate clip scaler",
        "fsdp2 clip state-made",
        slow("by-hand"),
        slow("fsdp1 clip"),
        slow("fsdp1 orig clip"),
        slow("fsdp2 mixed"),
        slow("tp"),
        slow("split"),
        slow("zero"),
        slow("sliced"),
        slow("derived"),
        slow("augmented workers"),
        slow("masked"),
        slow("noise"),
        slow("noisy-forward"),
        slow("drawn evaluated"),
        slow("counted"),
        slow("gathered"),
        slow("unseeded"),
        slow("gpus fsdp2 clip reinitialised"),
    ],
)
def test_a_correct_job_agrees(switches):
    agrees(verify(switches))


@pytest.mark.slow
def test_a_mesh_of_two_dimensions_agrees():
    agrees(verify("tp fsdp2", 4))


@pytest.mark.parametrize(
    ("switches", "said"),
    [
        ("dropout batchnorm", "Turned off in both runs, to compare them: BatchNorm's batch statistics, dropout."),
        slow("compiled", "Turned off in both runs, to compare them: torch.compile."),
        slow("lr-scaled", "The job's learning rate is 2 times that of one process. That is taken as meant."),
        slow("bf16", "A relative error of up to 3e-02 counts as rounding."),
    ],
)
def test_what_was_allowed_for_is_stated(switches, said):
    assert said in agrees(verify(switches))


@pytest.mark.parametrize(
    ("switches", "rule", "said"),
    [
        ("by-hand unaveraged", "gradient-scale", "exactly 2.00 times the reference, which is the world size"),
        ("ignored", "mean-of-means", r"the ranks had \d and \d target tokens, and each took its own mean"),
        slow("divided-again", "gradient-scale", "exactly 0.50 times the reference, which is one over the world size"),
        slow("gpus times-world", "gradient-scale", "exactly 2.00 times"),
        slow("gpus ignored", "mean-of-means", "target tokens"),
        slow("summed", "gradient-scale", "The loss is a sum"),
        slow("accumulate twice", "divided-twice", "0.50 times that of one big batch"),
        slow("accumulate cleared", "micro-batches-lost", "only 1 of 2 micro-batches"),
        slow("summing-hook", "gradient-scale", "A comm hook has to divide"),
        slow("shared-penalty", "gradient-differs", "scaled by another constant"),
        slow("accumulate micro-clip", "clipping-differs", "clipped between the micro-batches"),
        slow("zeroed", "no-gradient", "every gradient is zero"),
        slow("fsdp1 plain-clip", "clipping-differs", "equal before clipping, and different after"),
        slow("by-hand early-clip", "clipping-differs", "each rank clips before they are reduced"),
        slow(
            "split no-input-reduce", "gradient-not-reduced", "(?s)`embed` and `norm`.*before the tensor-parallel block"
        ),
        slow("short-schedule", "schedule-differs", "in step 2, the learning rate is 0.00854, against 0.00962"),
        slow("decay", "update-differs", "`weight_decay` is 0.2 against 0.1"),
        slow("batch-variance", "gradient-differs", "samples meet each other"),
    ],
)
def test_a_bug_is_named_with_its_line(switches, rule, said):
    report = verify(switches)
    finding = report.findings[0]
    assert (finding.family, finding.rule, finding.severity, finding.ranks) == ("silent", rule, "error", [0, 1]), report
    assert re.search(said, str(finding)), report
    assert finding.locations[0].line in blamed(switches), report


@pytest.mark.parametrize(
    ("switches", "rule", "said"),
    [
        ("shuffled-forward", "cannot-verify", "the step draws random numbers"),
        slow("own-slices", "cannot-verify", "No DataLoader feeds the model"),
        slow("own-heads", "cannot-verify", "the job trains `heads.1`, which one process did not use"),
        slow("over-constant", "cannot-verify", "divided by the constant 6"),
        slow("accumulate short-epoch", "short-accumulation", "the step has only 1 of 2 micro-batches"),
        slow("accumulate undivided", "undivided-accumulation", "2.00 times that of one big batch"),
    ],
)
def test_a_doubt_is_a_warning_and_never_an_agreement(switches, rule, said):
    report = verify(switches)
    assert [(finding.rule, finding.severity) for finding in report.findings] == [(rule, "warning")], report
    assert said in str(report)
    assert "trains what one process would" not in str(report)
