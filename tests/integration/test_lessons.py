"""The workshop: each lesson shows its bug, and its check tells a fix from no fix."""

import ast
import re
import runpy
import shutil
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import nbformat
import pytest

import distdebug
from distdebug.cli.lab import copy_notebooks

ROOT = Path(__file__).parents[2]
REFRESH = runpy.run_path(str(ROOT / "notebooks/refresh.py"))
PATHS = REFRESH["lessons"]()
PRINT_FINDINGS = """
import glob
reports = [distdebug.load(run).report() for run in glob.glob("distdebug-runs/*")]
print(sorted((finding.rule, finding.ranks) for report in reports for finding in report.findings[:1]))
"""

SHARD = "def shard(model, mesh): [fully_shard(part, mesh=mesh) for part in "
OPTIMIZER = 'optimizer.load_state_dict(state["optimizer"])'
RAISES = {
    "01": "%%ranks\ndef run_epoch(mine=7): 1 / 0",
    "05": "%%writefile lm_options.py\nmine = 7; 1 / 0",
    "07": "class Flag:\n    def __bool__(self, mine=7): 1 / 0\nsettings = {**reported, 'checkpointing': Flag()}",
    "11": "%%ranks\ndef train(mine=7): 1 / 0",
    "13": "%%ranks\ndef train(mine=7): 1 / 0",
}
"""An answer that raises, for the lessons whose exercise is not simply a function of the notebook."""

pytestmark = pytest.mark.slow
every_lesson = pytest.mark.parametrize("path", PATHS, ids=[path.stem for path in PATHS])


@dataclass
class Lesson:
    findings: list[tuple[str, list[int]]]
    """The first rule, and the ranks that it blames, in the latest run of each job, the check's included."""
    shows: list[str]
    """What the lesson's prose relies on in its outputs."""
    wrong_fixes: dict[str | tuple[str, str], str] = field(default_factory=dict)
    """A new cell, or a replacement in the exercise's, that is not right; and what the check says to it."""
    hinted: tuple[str | tuple[str, str], ...] = ()
    """What a learner writes who follows a report's hint, where the solution does something else."""


LESSONS = {
    "01": Lesson(
        [("exception", [2]), ("uneven-batches", [2])],
        ["model ready", "<Figure>", "Failed: rank 2 raised", "torch.Size([16, 7])", "Hang: rank 2 ran one batch more"],
        {"%%ranks\ndef run_epoch(): pass": "did not train"},
        (("sampler=my_rows", "sampler=DistributedSampler(data)"),),
    ),
    "02": Lesson(
        [("different-shape", [2]), ("conditional-collective", [0])],
        ["'all_reduce': 6.0", "Hang: rank 0 reached all_reduce", "can skip an iteration", "Mismatch: rank 2"],
        {"def mean_loss(losses): mean = losses.mean(); dist.all_reduce(mean); return mean.item() / 3": "got 7"},
        (
            """
def mean_loss(losses):
    dist.all_gather_object(pieces := [None] * 3, losses)
    return torch.cat(pieces).mean().item()
""",
        ),
    ),
    "03": Lesson(
        [("uneven-batches", [0])] * 2,
        ["Finished.", "gave 6 batches on rank 0", "{'batches': 5, 'in this group': 1}"],
        {"def train_epoch(model, optimizer, batches): pass": "ran only 0"},
        (
            (
                "    for start in",
                "    dist.all_reduce(fewest := torch.tensor(len(batches)), dist.ReduceOp.MIN)\n"
                "    batches = batches[:fewest]\n    for start in",
            ),
            """
def train_epoch(model, optimizer, batches):
    with model.join():
        for start in range(0, len(batches), 2):
            optimizer.zero_grad()
            for inputs, labels in batches[start : start + 2]:
                nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
""",
        ),
    ),
    "04": Lesson(
        [("uneven-generation", [0])] * 2,
        ["[0] sample:", "FSDP all-gather"],
        {"def translate(model, source): return [model(torch.tensor(source[:1])).argmax().item()]": "should return"},
        (
            """
def translate(model, source):
    words = [source[0]]
    while True:
        dist.all_reduce(unfinished := torch.tensor(int(len(words) <= len(source))), dist.ReduceOp.MAX)
        if not unfinished:
            return words[1 : len(source) + 1]
        words.append(model(torch.tensor([words[-1]])).argmax().item())
""",
        ),
    ),
    "05": Lesson(
        [("unpicklable-dataset", [1, 2, 3]), ("unpicklable-dataset", [1])],
        ["Finished.", "`dataset.config.task.break_mode`", "Rank 0 is only waiting", "('lm_options', 'Choices')"],
        hinted=(("BreakMode = ", "Choices = BreakMode = "),),
    ),
    "06": Lesson(
        [("moved-after-wrapping", [1]), ("moved-after-wrapping", [1, 2])],
        ["cuda:0 and cuda:1", "self.model = model.to(device)", "'epoch': 1", "(The GPUs are simulated.)"],
        {
            "def evaluate(model): pass": "no longer returns",
            "def evaluate(m): parsed = Parser(m).parse([4, 8, 15]); m.cuda(); return parsed": "cuda:0",
            ("Parser(model)", "Parser(__import__('copy').deepcopy(model))"): "which is rank 0's GPU",
        },
    ),
    "07": Lesson(
        [("fsdp-state", [0, 1])] * 2,
        ["but current state is TrainingState.BACKWARD_PRE", "encoder  FORWARD > IDLE > BACKWARD_PRE\n", "Finished."],
        {"settings = {**reported, 'mixed_precision': False}": "gives up"},
    ),
    "08": Lesson(
        [],
        ["root gathered its full 64.0 KiB", "freed all but its 4.0 KiB", "prefetched", "has stepped", "up to 104 KiB"],
        {
            "def shard(model, mesh): pass": "in no unit",
            ("model.encoder", "[*model.encoder, model.decoder]"): "up to 88",
            ("    fully_shard(model, mesh=mesh)", ""): "in no unit",
            f"{SHARD}[*model.encoder, *model.decoder]]": "acts as a root. A rank holds up to 120",
            f"{SHARD}[model, *model.encoder]]": "did not finish",
        },
    ),
    "09": Lesson(
        [("input-on-wrong-device", [0]), ("input-on-wrong-device", [0, 1])],
        ["moved from cpu to cuda:0", "it is not a buffer", "unregistered layers", "about to run", "are simulated"],
        {
            """
def move_by_hand(self, device):
    self.scale, self.heads = self.scale.to(device), [head.to(device) for head in self.heads]
    return nn.Module.to(self, device)
Tagger.to = move_by_hand
def next_batch(device): return torch.rand(4, 8, device=device)
""": "the optimizer does not get"
        },
    ),
    "10": Lesson(
        [("straggler", [2])] * 2,
        ["for rank 2, which spends longer in data loading", "waiting in a collective", "<Figure>"],
        {
            "def my_clips(rank, ranks): return [rank]": "left out",
            "def my_clips(rank, ranks): torch.manual_seed(0); return torch.randperm(24).tolist()[rank::3]": "possible",
        },
    ),
    "11": Lesson(
        [("non-finite", [1])],
        ["the replicas have drifted apart", "(`.module`)", "in 4 of 6 elements", "NaN first appeared on rank 1"],
        {
            ("loss_of(model.module,", "loss_of(model,"): "The learning rates differ",
            "%%ranks\ndef train(): return DistributedDataParallel(Adder())": "away from 1",
        },
    ),
    "12": Lesson(
        [("skipped-iteration", [1])] * 2,
        ["value of $TRACKER_TOKEN", "shared: logging in with [removed]", "names: lengths.json", "FileNotFoundError"],
        {"def document_lengths(): return [8, 8, 8]": "no longer has the original bug"},
    ),
    "13": Lesson(
        [("outside-the-plan", [0, 1, 2, 3])],
        [
            "differs along tp",
            "different batches within the tp group",
            "a copy (not in the plan)",
            "model.down  forward",
        ],
        {
            ("manual_seed(rank)", "manual_seed(0)"): "on the same batches",
            "%%ranks\ndef train(): return build()": "the loss on new inputs",
        },
        (("manual_seed(rank)", 'manual_seed(mesh["dp"].get_local_rank())'),),
    ),
    "14": Lesson(
        [("microbatch-shape", [0])] * 2,
        ["in the forward of microbatch 0", "drop_last=True", "Pipeline bubble", "<Figure>"],
        {"def batches(samples): return samples.split(BATCH)[:-1]": "only 32 of the 44"},
    ),
    "15": Lesson(
        [],
        ["Finished.", "target tokens, and each took its own mean", "<Figure>"],
        {
            """
def loss_of(logits, tags):
    dist.all_reduce(count := (tags != -100).sum())
    return nn.functional.cross_entropy(logits, tags, reduction="sum") / count
""": "exactly 0.50 times"
        },
    ),
    "16": Lesson(
        [],
        ["In step 9 (the 1st of the second run), on every rank, the runs draw different random numbers", "<Figure>"],
        {
            (OPTIMIZER, f"{OPTIMIZER}; torch.set_rng_state(state['generators'][0])"): "on rank 1",
            (OPTIMIZER, f"{OPTIMIZER}; torch.set_rng_state(state['generators'][dist.get_rank()])"): "In step 10",
        },
    ),
}


def read(path):
    return nbformat.read(path, as_version=4)


def tagged(notebook, tag):
    (cell,) = (cell for cell in notebook.cells if tag in cell.metadata.get("tags", ()))
    return cell


def shown(*cells):
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    return "\n".join(output.get("text") or output.data["text/plain"] for output in outputs)


def assert_tells_its_story(notebook, lesson):
    text = shown(*notebook.cells)
    assert [phrase for phrase in lesson.shows if phrase not in text] == [], text
    assert shown(tagged(notebook, "check")).startswith("Not yet:"), text
    # GitHub shows these to everyone.
    assert not re.findall(r"(?<![\w.…])/(?:home|Users|root|tmp|var|opt|usr|work|private)/\S*|site-packages|\x1b", text)


@every_lesson
@pytest.mark.timeout(300)
def test_it_shows_its_bug_and_only_a_real_fix_passes_its_check(path, workspace):
    if path.name.startswith("07"):
        pytest.importorskip("fairscale")
    lesson, notebook, new_cell = LESSONS[path.name[:2]], read(path), nbformat.v4.new_code_cell
    (solution,) = re.findall(r"```python\n(.*?)```", tagged(notebook, "solution").source, re.DOTALL)
    own_cells = len(notebook.cells)
    # One kernel does it all, as a learner's would: Run All, then one attempt after another.
    notebook.cells.append(new_cell(PRINT_FINDINGS))
    exercise, check = tagged(notebook, "exercise").source, tagged(notebook, "check").source

    def submit(answer):
        notebook.cells += [new_cell(answer if isinstance(answer, str) else exercise.replace(*answer)), new_cell(check)]
        return notebook.cells[-1]

    refusals = list(map(submit, lesson.wrong_fixes))
    raising = RAISES.get(path.name[:2]) or "def {}(*_, mine=7): 1 / 0".format(*re.findall(r"(?m)^def (\w+)", exercise))
    raised = submit(raising)
    asked = new_cell("print(distdebug.current().eval('mine')[0])")
    notebook.cells.append(asked)
    passes = list(map(submit, (*lesson.hinted, solution)))
    # A cell that steps shows the same when it is run again.
    stepping = [
        cell for cell in notebook.cells[:own_cells] if re.search(r"(?m)^job\.(step|until|resume)\(", cell.source)
    ]

    again = [new_cell(cell.source) for cell in stepping]
    for cell, twin in zip(stepping, again, strict=True):
        notebook.cells.insert(notebook.cells.index(cell) + 1, twin)
    own_cells += len(again)

    REFRESH["execute"](notebook, workspace)

    assert ast.literal_eval(shown(notebook.cells[own_cells])) == sorted(lesson.findings)
    REFRESH["make_static"](notebook, workspace)
    assert list(map(shown, again)) == list(map(shown, stepping))
    assert shown(raised).startswith("Not yet:") and "1 / 0" in shown(raised), shown(raised)
    assert shown(asked).startswith("7\n"), shown(asked)
    for refusal, reason in zip(map(shown, refusals), lesson.wrong_fixes.values(), strict=True):
        assert refusal.startswith("Not yet:") and reason in refusal, refusal
    for verdict in map(shown, passes):
        assert verdict.startswith("Solved."), verdict
    del notebook.cells[own_cells:]
    assert_tells_its_story(notebook, lesson)


@every_lesson
def test_it_is_saved_with_small_static_outputs(path):
    notebook = read(path)
    nbformat.validate(notebook)
    assert_tells_its_story(notebook, LESSONS[path.name[:2]])
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    # Findings name cells by these numbers.
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    formats = {name for cell in code for output in cell.outputs for name in output.get("data", ())}
    assert formats <= {"text/plain", "image/png"}
    assert notebook.metadata == REFRESH["METADATA"]
    assert path.stat().st_size < 100_000


@every_lesson
def test_it_goes_from_symptom_to_verify_with_a_folded_solution(path):
    notebook = read(path)
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    steps = ["Symptom", "Predict", "Investigate", "Exercise", "Verify"]
    assert re.findall(rf"^## ({'|'.join(steps)})\b", prose, re.MULTILINE) == steps
    order = [notebook.cells.index(tagged(notebook, tag)) for tag in ("exercise", "check", "solution")]
    assert order == sorted(order)
    assert tagged(notebook, "solution").source.startswith("<details>")
    if any("simulate_gpus" in cell.source for cell in notebook.cells):
        assert "**simulated**" in prose
    if "03" <= path.name[:2] <= "07":
        assert re.search(r"\(https://github.com/\S+/issues/\d+\)", prose)
    # Only the lessons are copied to a learner's folder, so they can link to no other file.
    assert set(re.findall(r"\]\((?!https:)(.*?)\)", prose)) <= {each.name for each in PATHS}


def test_the_quick_start_and_the_guide_list_every_lesson():
    assert [path.name[:2] for path in PATHS] == list(LESSONS)
    assert all(f"({path.name})" in PATHS[0].read_text() for path in PATHS[1:])
    assert all(f"(../notebooks/{path.name})" in (ROOT / "docs/workshop.md").read_text() for path in PATHS)


def test_the_next_links_follow_the_workshops_two_plans():
    rows = re.findall(r"\(\.\./notebooks/(\S+)\) \|.*\|(.*)\|.*\|", (ROOT / "docs/workshop.md").read_text())
    ending = {path.name: read(path).cells[-1].source.splitlines()[-1] for path in PATHS}
    links = {name: re.findall(r"\]\((.*?)\)", line) for name, line in ending.items()}
    for name, following in pairwise(name for name, _ in rows):
        assert links[name][0] == following
    for name, following in pairwise(name for name, minutes in rows if minutes.strip()):
        assert links[name][-1] == following
    assert len(rows) == len(PATHS) and links[rows[-1][0]] == []


def test_lesson_7_keeps_its_answer_for_the_solution():
    assert "flatten_parameters" not in shown(*read(PATHS[6]).cells)


def test_lab_hands_out_a_teachers_edit_in_place_of_an_untouched_copy(workspace):
    shutil.copytree(ROOT / "notebooks", "notebooks")
    Path("distdebug").mkdir()
    untouched, worked_on, *_ = copy_notebooks(Path("class"))
    worked_on.write_text("the learner's")
    for copy in (untouched, worked_on):
        Path("notebooks", copy.name).write_text("the teacher's")
    copy_notebooks(Path("class"))
    assert (untouched.read_text(), worked_on.read_text()) == ("the teacher's", "the learner's")


def test_lab_copies_the_lessons_of_an_installed_package_and_keeps_edits(workspace, monkeypatch, capsys):
    shutil.copytree(ROOT / "notebooks", "site/distdebug/notebooks")
    monkeypatch.setitem(copy_notebooks.__globals__, "__file__", str(workspace / "site/distdebug/cli/lab.py"))
    edited, deleted, linked, *_ = copy_notebooks(Path("my/lessons"))
    assert sorted(path.name for path in Path("my/lessons").iterdir()) == [path.name for path in PATHS]

    edited.write_text("mine")
    deleted.unlink()
    linked.unlink()
    linked.symlink_to(workspace / "unmounted.ipynb")
    copy_notebooks(Path("my/lessons"))
    assert edited.read_text() == "mine"
    assert deleted.read_bytes() == PATHS[1].read_bytes()
    assert linked.is_symlink() and not linked.exists()
    assert f"Copied 1 lesson to my/lessons.\nKept your {len(PATHS) - 1} lessons" in capsys.readouterr().out


def test_lab_says_why_it_cannot_copy(workspace, monkeypatch):
    Path("file").touch()
    with pytest.raises(distdebug.UsageError, match="Cannot copy the lessons to file/lessons: Not a directory"):
        copy_notebooks(Path("file/lessons"))
    monkeypatch.setitem(copy_notebooks.__globals__, "__file__", str(workspace / "site/distdebug/cli/lab.py"))
    with pytest.raises(distdebug.UsageError, match="has no lessons"):
        copy_notebooks(Path("lessons"))
