"""`diff` on real runs: one that saves, and others that resume from it, rightly or wrongly."""

import json
import shutil
from functools import cache
from pathlib import Path

import pytest
from click.testing import CliRunner
from helpers import SAMPLES, SUPPORT, ok

import distdebug
from distdebug.cli import main

SCRIPT = SUPPORT / "resumable.py"
SOURCE = SCRIPT.read_text().split("\n")
slow = pytest.mark.slow


def run(words, nproc=2, **options):
    options |= {"simulate_gpus": nproc} if "cuda" in words else {}
    job = distdebug.launch(shutil.copy(SCRIPT, "train.py"), nproc, args=words.split(), **options)
    assert job.wait().status == "ok", job
    assert not [note for note in job.report().notes if "probe failed" in note]
    return job


@pytest.fixture(scope="module")
def first_runs(tmp_path_factory):
    """Gives the folder in which a layout has been run once, and has left its checkpoint."""

    @cache
    def folder(layout, nproc):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(path := tmp_path_factory.mktemp("first"))
            run(layout, nproc, out="first").close()
        return path

    return folder


@pytest.fixture
def resume(first_runs, monkeypatch):
    def compare(layout="", mistake="", nproc=2):
        monkeypatch.chdir(first_runs(layout, nproc))
        return distdebug.diff("first", run(f"{layout} resume {mistake}", nproc))

    return compare


def case(*values, marks=slow):
    return pytest.param(*values, marks=marks, id=" ".join(values[:2]).strip())


@pytest.mark.parametrize(
    ("layout", "mistake", "differs", "ranks", "line", "words"),
    [
        case("", "rank-0-rng", "rng", [1], "set_rng_state", "the state that rank 0 had", marks=()),
        case("", "no-scheduler", "lr", [0, 1], "scheduler.step()", "last_epoch of `scheduler` is 1", marks=()),
        case("", "no-position", "data", [0, 1], "islice(loader", "1st batch of its pass", marks=()),
        case("", "no-optimizer", "optimizer", [0, 1], "optimizer.load_state_dict", "without its state", marks=()),
        case("", "half", "weights", [0, 1], "net.load_state_dict", "bfloat16", marks=()),
        case("", "no-ema", "weights", [0, 1], "torch.load", "`ema.up.weight`"),
        case("no-dropout", "no-ema", "weights", [0, 1], "torch.load", "equal the model's weights"),
        case("", "heavier", "gradients", [0, 1], ".backward()", "output agrees, but the loss"),
        case("", "no-numpy-rng", "rng", [0, 1], "np.random.set_state", "np.random.set_state"),
        case("", "no-python-rng", "rng", [0, 1], "random.setstate", "random.setstate"),
        case("", "no-generator", "rng", [0, 1], "noise.set_state", "the generator `noise`"),
        case("", "no-numpy-rng no-torch-rng", "rng", [0, 1], "set_rng_state", "np.random.get_state()"),
        case("loader-draws", "", "rng", [0, 1], "islice(loader", "began a pass over a DataLoader"),
        case("", "repeat", "data", [0, 1], "islice(loader", "off-by-one"),
        case("", "wrong-epoch", "data", [0, 1], "islice(loader", "sampler's epoch is 4"),
        case("", "lax", "weights", [0, 1], "net.load_state_dict", "did not find `up.weight`"),
        case("", "no-frozen", "weights", [0, 1], "net.load_state_dict", "`fixed.weight`"),
        case("", "no-buffers", "weights", [0, 1], "net.load_state_dict", "`norm.running_mean`"),
        case("", "rank-0-weights", "weights", [1], "net.load_state_dict", "on rank 1"),
        case("", "no-shadow", "weights", [0, 1], "torch.load", "shadow['up.weight']"),
        case("", "eval", "gradients", [0, 1], "output = model", "model.train()"),
        case("", "frozen", "gradients", [0, 1], ".backward()", "`head.bias`"),
        case("accumulate", "short", "data", [0, 1], "islice(loader", "1 backward in the second run, and 2"),
        case("two", "no-other", "optimizer", [0, 1], "other.step()", "`momentum_buffer`"),
        case("amp", "no-scaler", "gradients", [0, 1], "torch.load", "scaler.load_state_dict"),
        case("zero", "no-count", "optimizer", [0, 1], "optimizer.load_state_dict", "step count is 0"),
        case("fsdp1", "no-optimizer", "optimizer", [0, 1], "set_state_dict(", "`exp_avg`"),
        case("fsdp2", "no-optimizer", "optimizer", [0, 1], "dcp.load", "`exp_avg`"),
        case("tp", "no-scheduler", "lr", [0, 1], "scheduler.step()", "learning rate"),
        case("cuda", "rank-0-rng", "rng", [1], "set_rng_state", "simulated"),
    ],
)
def test_a_wrong_resume_is_explained(resume, layout, mistake, differs, ranks, line, words):
    report = resume(layout, mistake)
    assert report.findings, report
    finding = report.findings[0]
    assert (finding.severity, finding.differs, finding.ranks) == ("error", differs, ranks), report
    assert any(line in SOURCE[at.line - 1] for at in finding.locations[:4]), report
    assert words in str(report)
    assert layout == "amp" or f"In step {44 if differs == 'lr' else 43} " in finding.summary


@pytest.mark.parametrize(
    "layout", ["", *(case(it) for it in ["accumulate", "two", "amp", "zero", "fsdp1", "fsdp2", "tp", "cuda"])]
)
def test_a_right_resume_agrees(resume, layout):
    report = resume(layout)
    ok(report)
    assert layout == "amp" or "after step 42 of the first run" in str(report)
    assert layout == "amp" or "agree in steps 43-50" in str(report)
    assert "no fingerprint" not in str(report)


@slow
def test_a_generator_that_nothing_draws_from_may_differ(resume):
    ok(resume("no-dropout", "no-torch-rng"))


@slow
def test_the_order_of_ddps_sums_is_only_rounding_and_hides_nothing(resume):
    assert ok(report := resume(nproc=3)) == {} and "only by rounding" in str(report)
    assert resume(mistake="no-scheduler", nproc=3).findings[0].differs == "lr"


@slow
def test_a_step_that_the_scaler_skipped_just_before_the_save(resume):
    assert ok(report := resume("overflow", nproc=3)) == {} and "scale differs" not in str(report)
    assert [each.differs for each in resume("overflow", "no-optimizer", nproc=3).findings] == ["optimizer"]


def test_runs_from_the_start(first_runs):
    first = first_runs("", 2) / "first"
    report = distdebug.diff(first, run("renamed"))
    assert ok(report) == {} and "agree in steps 1-16, 24, 32, 43-50" in str(report) and "other names" in str(report)
    (finding,) = distdebug.diff(first, run("other-seed")).findings
    assert finding.differs == "weights" and finding.summary.startswith("In step 1,") and "manual_seed" in finding.hint


@slow
def test_runs_that_cannot_be_compared_say_why(first_runs):
    first = first_runs("", 2) / "first"
    for second, words in [
        (run("wider"), "`tail.weight` [7, 6]"),
        (run("", 1), "world sizes differ"),
        (run("", silent_checks="off"), 'recorded with silent_checks="off"'),
        (SAMPLES / "format-1-drift.zip", "release from before"),
    ]:
        (finding,) = distdebug.diff(first, second).findings
        assert finding.severity == "warning" and words in str(finding)
    stopped, resumed = run("stop other-seed"), run("resume wrong-epoch")
    assert "no later step in common" in distdebug.diff(stopped, resumed).findings[0].summary
    assert "cannot be aligned" in distdebug.diff(first, resumed).findings[0].summary


def test_the_command_the_picture_and_the_notebook(first_runs, monkeypatch):
    monkeypatch.chdir(first_runs("", 2))
    second = run("resume no-scheduler").path
    result = CliRunner().invoke(main, ["diff", "--json", "report.json", str(second), "first"])
    assert result.exit_code == 1 and "The first run goes on after step 42 of the second run" in result.output
    assert json.loads(Path("report.json").read_text())["findings"][0]["differs"] == "lr"
    for paths in (["first", "first"], ["first", "nothing"]):
        assert CliRunner().invoke(main, ["diff", *paths]).exit_code == 2

    report = distdebug.diff(second, "first")
    assert "data:image/png" in report._repr_html_()
    cells = json.loads(report.export("repro.ipynb").path.read_text())["cells"]
    code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    assert code.index("second_again = job") < code.index("first_again = job")  # the one that saves has to run first
    *loads, again = code[:3]
    exec("\n".join(loads), names := {})
    assert eval(again, names).findings[0].summary == report.findings[0].summary


@slow
def test_a_late_save_with_safetensors_on_one_rank_and_a_model_with_no_module(script):
    pytest.importorskip("safetensors")
    body = """
        from safetensors.torch import load_file, save_file

        weight, start = torch.ones(4, requires_grad=True), 0
        optimizer = torch.optim.SGD([weight], lr=0.001)
        torch.manual_seed(rank)
        if os.path.exists("weights"):
            weight.data, start = load_file("weights")["weight"], 303
        for step in range(start + 1, 310):
            (weight * torch.rand(4)).square().sum().backward()
            dist.all_reduce(weight.grad)
            optimizer.step()
            optimizer.zero_grad()
            if step == 303 and rank == 0:
                save_file({"weight": weight}, "weights")
    """
    ok((first := script(body, 2)).wait())
    ok((second := script(body, 2)).wait())
    (finding,) = distdebug.diff(first, second).findings
    assert (finding.differs, finding.ranks) == ("rng", [0, 1]) and finding.summary.startswith("In step 304 ")


def test_dropout_within_a_closure(script):
    body = """
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 32), nn.Dropout())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        torch.manual_seed({})
        optimizer.step(lambda: model(torch.ones(2)).square().sum().backward())
    """
    ok((first := script(body.format(1), 1)).wait())
    ok((second := script(body.format(2), 1)).wait())
    assert [each.differs for each in distdebug.diff(first, second).findings] == ["rng"]


def test_a_damaged_recording_is_never_said_to_agree(first_runs):
    first = first_runs("", 2) / "first"
    events = Path(shutil.copytree(first, "copy"), "rank1.jsonl")
    events.write_bytes(events.read_bytes()[: events.stat().st_size // 2])
    (finding,) = distdebug.diff(first, "copy").findings
    assert finding.severity == "warning" and "the second run is incomplete" in finding.summary


@slow
def test_a_job_that_saves_at_every_step_takes_few_fingerprints(script):
    body = """
        model = nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        start = 0
        if os.path.exists("700.pt"):
            model.load_state_dict(torch.load("700.pt"))
            start = 700
        for step in range(start + 1, 901):
            optimizer.param_groups[0]["lr"] = 0.01 / (step - start)
            model(torch.full((2,), step / 900)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            torch.save(model.state_dict(), f"{step}.pt" if step == 700 else "latest.pt")
    """
    first = script(body, 1)
    ok(first.wait())
    ok((second := script(body, 1)).wait())
    assert (first.path / "rank0.jsonl").read_text().count('"StepFingerprint"') < 300
    (finding,) = distdebug.diff(first, second).findings
    assert finding.differs == "lr" and finding.summary.startswith("By step 7")
