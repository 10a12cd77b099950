"""Alignment and causes, on made-up fingerprints of a model with one parameter."""

import pytest
from made_up import MadeUpJob

from distdebug.diffing.alignment import align
from distdebug.diffing.comparison import compare, notes
from distdebug.diffing.runs import Restore, Run, Save, Step
from distdebug.recording import events as ev

SAVE, FORWARD, BACKWARD, STEP = 5000, 2, 3, 4
TABLE = ev.TrackedTensors(1, "Adam", (ev.Tracked("w", (2,), "parameter", True, 0, True),))
OTHER_UPDATE = {"after": [7]}
OTHER_GRADIENTS = {"gradients": [7], "norms": [2.0], **OTHER_UPDATE}
ROUNDED = {"gradients": [7], "norms": [1 + 1e-7], **OTHER_UPDATE}


def forward(n, **changes):
    usual = {"generators": {"torch": n}, "batch": ev.Batch(1, n, 0, n), "inputs": n, "output": n}
    return ev.ForwardFingerprint(FORWARD, 1, **usual | changes)


def run(name, steps, start=0, changes=None, ranks=(0, 1)):
    """Each checksum of step n is n. `changes` gives, by step, the fields that are otherwise on `ranks`."""
    job = MadeUpJob(2)
    made = Run(name, job.recording)
    for n in steps:
        fields = {key: [n] for key in ("weights", "gradients")} | {"after": [n + 1], "state": {"exp_avg": [n]}}
        fields |= {"norms": [1.0], "losses": [1.0], "rates": [0.1], "count": n - 1, "schedulers": {"scheduler": n}}
        fields |= {"forwards": [forward(n)], "generators_before": {"torch": n}, "generators": {"torch": n + 1}}
        for rank in job.ranks:
            own = fields | ((changes or {}).get(n, {}) if rank in ranks else {})
            site, backward, _ = (job.site(rank, line) for line in (STEP, BACKWARD, FORWARD))
            event = ev.StepFingerprint(site, n - start, n - start, backward=backward, **own)
            made.steps.setdefault(n - start, {})[rank] = Step(event, TABLE, job.recording.ranks[rank])
    return made


def resumed(changes=None, first_changes=None, ranks=(0, 1)):
    steps = [SAVE + n for n in (1, 2, 3, 24)]
    first = run("the first run", [1, 2, *steps], changes=first_changes)
    second = run("the second run", steps, SAVE, changes, ranks)
    first.saves.append(Save(ev.Saved(1, SAVE, "file"), None))
    second.restores.append(Restore(ev.Restored(1, "checkpoint", "file"), None, 0))
    return compare(align(first, second))


def told(result):
    return [(finding.differs, finding.ranks, " ".join(finding.summary.split()[:3])) for finding in result.findings]


@pytest.mark.parametrize(
    ("differs", "changes"),
    [
        ("weights", {"weights": [7], "forwards": [forward(5001, output=7)], **OTHER_GRADIENTS}),
        ("data", {"forwards": [forward(1)], **OTHER_GRADIENTS}),
        ("rng", {"forwards": [forward(5001, output=7, generators={"torch": 7})], **OTHER_GRADIENTS}),
        ("lr", {"rates": [0.2], **OTHER_UPDATE}),
        ("optimizer", {"state": {}, "count": None, **OTHER_UPDATE}),
        ("gradients", {"losses": [2.0], **OTHER_GRADIENTS}),
    ],
)
def test_only_the_cause_is_a_finding_and_only_on_its_rank(differs, changes):
    result = resumed({5001: changes, 5002: {"weights": [7]}}, ranks=[1])
    assert told(result) == [(differs, [1], "In step 5001")]


def test_runs_are_aligned_by_their_weights_in_either_order():
    whole, part = run("whole", range(1, 9)), run("part", range(5, 9), start=4)
    for alignment in (align(whole, part), align(part, whole)):
        assert (alignment.first.name, alignment.offset, list(alignment.steps)) == ("whole", 4, [5, 6, 7, 8])


def test_a_run_that_loads_an_unknown_checkpoint_is_not_aligned():
    other = run("other", [101, 102], start=100)
    other.restores.append(Restore(ev.Restored(1, "checkpoint", "file"), None, 0))
    assert align(run("whole", range(1, 9)), other) is None


def test_state_that_changes_nothing_is_no_finding():
    result = resumed({5001: {"forwards": [forward(5001, generators={"torch": 7})], "schedulers": {"scheduler": 1}}})
    assert result.findings == [] and result.agreed == [5001, 5002, 5003, 5024]
    assert "The last_epoch of `scheduler` is 1 against 5001, with no effect so far" in " ".join(notes(result))


def test_other_batches_that_change_nothing_get_a_note():
    result = resumed({5001: {"forwards": [forward(1)]}})
    assert result.findings == [] and "load different batches" in " ".join(notes(result))
    assert "batches" not in " ".join(notes(resumed()))


@pytest.mark.parametrize(("batch", "word"), [(5000, "repeated"), (5002, "skipped")])
def test_a_batch_that_is_one_off(batch, word):
    (finding,) = resumed({5001: {"forwards": [forward(batch)], **OTHER_GRADIENTS}}).findings
    assert f"So one batch is {word}." in finding.evidence and "off-by-one" in finding.hint


def test_a_learning_rate_that_was_lost_with_the_optimizer_is_no_finding_of_its_own():
    lost = {"state": {}, "count": None, "rates": [0.2], **OTHER_UPDATE}
    assert [each.differs for each in resumed({5001: lost}).findings] == ["optimizer"]
    both = resumed({5001: lost | {"schedulers": {"scheduler": 0}}})
    assert [each.differs for each in both.findings] == ["lr", "optimizer"]


def test_a_save_between_two_backwards():
    whole = {5001: {"forwards": [forward(5000), forward(5001)], "losses": [1.0, 1.0]}}
    assert resumed(first_changes=whole).findings == []
    (finding,) = resumed({5001: OTHER_GRADIENTS}, whole).findings
    assert finding.differs == "gradients" and "accumulated before the save are lost" in finding.summary


def test_runs_that_part_between_two_fingerprints_claim_no_exact_step():
    result = resumed({5024: {"weights": [7], "rates": [0.2], **OTHER_GRADIENTS}})
    assert told(result) == [("lr", [0, 1], "By step 5024")] and "agree in step 5003" in result.findings[0].evidence


def test_rounding_may_grow_but_not_leap():
    drifted = {"weights": [7], **ROUNDED}
    rounding = {5001: ROUNDED, 5002: drifted, 5003: drifted, 5024: drifted | {"losses": [1.1]}}
    result = resumed(rounding)
    assert result.findings == [] and result.rounded == 5001
    assert told(resumed(rounding | {5003: drifted | {"losses": [1.1]}})) == [("gradients", [0, 1], "In step 5003")]


def test_a_rank_that_learnt_late_of_the_save_is_judged_by_its_next_step():
    unseen = {5001: {"forwards": [], "losses": [], "missed": 1}}
    changes = {
        n: {"forwards": [forward(n, output=7, generators={"torch": 7})], **OTHER_GRADIENTS} for n in (5001, 5002)
    }
    assert told(resumed(changes, unseen, ranks=[1])) == [("rng", [1], "In step 5001")]


@pytest.mark.parametrize("seen", [True, False])
def test_a_step_that_was_skipped_before_the_save_is_left_out(seen):
    both = {"forwards": [forward(5000), forward(5001)], "losses": [None, 1.0], "scales": [8.0, 4.0]}
    first = {5001: {"skipped": 1} | (both if seen else {"missed": 1, "scales": [4.0]})}
    assert resumed({5001: {"scales": [4.0], **ROUNDED}}, first).findings == []
    heavier = resumed({5001: {"scales": [4.0], "losses": [2.0], **OTHER_GRADIENTS}}, first)
    assert "the loss is 0.5 against 0.25" in heavier.findings[0].evidence
    (finding,) = resumed({5001: {"scales": [8.0], **OTHER_GRADIENTS}}, first).findings
    assert "scale is 8 in the second run, and 4 in the other" in finding.evidence


def test_a_scheduler_that_is_ahead_by_a_skipped_step_is_no_finding_of_its_own():
    first = {"forwards": [forward(5001), forward(5002)], "losses": [None, 1.0], "scales": [8.0, 4.0], "skipped": 1}
    for count, expected in [(5000, ["gradients"]), (0, ["gradients", "lr"])]:
        second = {"scales": [4.0], "rates": [0.2], "schedulers": {"scheduler": count}, **OTHER_GRADIENTS}
        assert [each.differs for each in resumed({5001: second}, {5001: first}).findings] == expected


def test_batches_that_are_drawn_ahead_with_no_loader():
    second = {"forwards": [forward(7, batch=None)], "generators_before": {"torch": 7}, **OTHER_GRADIENTS}
    result = resumed({5001: second}, {5001: {"forwards": [forward(5001, batch=None)]}})
    result.alignment.steps[5001][0].first.event.generators_before = {"torch": 1}  # rank 0 has evaluated
    (finding,) = compare(result.alignment).findings
    assert (finding.differs, finding.ranks) == ("data", [0, 1])
    assert "torch.get_rng_state()" in finding.hint and "fetched ahead" in finding.hint and "sampler" not in finding.hint


@pytest.mark.parametrize(("step", "words"), [(2, "the step count that sets it"), (5002, "off-by-one")])
def test_a_rate_that_is_set_by_hand_is_traced_to_its_step(step, words):
    other = {"rates": [0.2], "schedulers": {}, **OTHER_UPDATE}
    (finding,) = resumed({5001: other}, {step: other}).findings
    assert f"the rate which the first run had in step {step}." in finding.evidence and words in finding.hint


def test_rounding_that_leaves_the_norms_equal():
    assert "rounding: their norms are equal" in " ".join(notes(resumed({5001: ROUNDED | {"norms": [1.0]}})))
