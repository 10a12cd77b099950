"""Small jobs of the transformers Trainer, accelerate and Lightning, launched, recorded under torchrun, and watched.

In each, `--bug` lets only rank 0 reach a call that hides a collective.
"""

import sys
from pathlib import Path

import pytest
from cluster import RECORD, agent
from harness import free_port
from helpers import eventually, marked_lines, ok
from watched import torchrun, watch

import distdebug

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

COMMON = """\
import sys, torch
from torch import nn
from torch.utils.data import DataLoader
BUG = "--bug" in sys.argv
torch.manual_seed(0)
data = [{"x": torch.rand(4), "labels": torch.rand(1)} for _ in range(16)]
"""
# gloo sometimes aborts while the interpreter shuts down, with or without distdebug, so a script that reaches its end
# skips that part of the shutdown. One that fails earlier keeps its own exit code.
ENDING = "import atexit, os; atexit.register(os._exit, 0)\n"
TRAINER = """
from transformers import Trainer, TrainingArguments
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)
    def forward(self, x, labels):
        return {"loss": nn.functional.mse_loss(self.layer(x), labels)}
args = TrainingArguments(
    "checkpoints", use_cpu=True, ddp_backend="gloo", per_device_train_batch_size=2, num_train_epochs=2,
    logging_steps=2, save_steps=4, report_to=[], disable_tqdm=True,
)
trainer = Trainer(Model(), args, train_dataset=data, eval_dataset=data)
trainer.train()
if trainer.is_world_process_zero() or not BUG:
    trainer.evaluate()  # here
trainer.accelerator.wait_for_everyone()
trainer.accelerator.end_training()
"""
ACCELERATE = """
from accelerate import Accelerator
accelerator = Accelerator(cpu=True)
model = nn.Linear(4, 1)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(data, 2))
for epoch in range(2):
    for batch in loader:
        loss = nn.functional.mse_loss(model(batch["x"]), batch["labels"])
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    if accelerator.is_main_process or not BUG:
        print(accelerator.gather(loss.detach()).mean())  # here
    accelerator.wait_for_everyone()
accelerator.end_training()
"""
LIGHTNING = """
import lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)
    def training_step(self, batch):
        loss = nn.functional.mse_loss(self.layer(batch["x"]), batch["labels"])
        if self.global_rank == 0 or not BUG:
            self.log("loss", loss, sync_dist=True)  # here
        return loss
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
if __name__ == "__main__":
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, logger=False, enable_progress_bar=False
    )
    trainer.fit(Model(), DataLoader(data, 2))
"""
ACCELERATE_LAUNCH = [
    *(sys.executable, "-c", "import loopback, accelerate.commands.launch as cli; cli.main()"),
    *("--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1", "--main_process_port"),
]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture(params=[TRAINER, ACCELERATE, LIGHTNING], ids=["trainer", "accelerate", "lightning"])
def program(request, workspace):
    Path("train.py").write_text(COMMON + request.param + ENDING)


def launched(*args):
    return distdebug.launch("train.py", 2, args=list(args)).wait()


def recorded(*args):
    with agent("--nproc-per-node=2", f"--master-port={free_port()}", *RECORD, "out", "train.py", *args) as torchrun:
        eventually(lambda: list(Path().glob("out/*/distdebug.json")), timeout=120)
        job = distdebug.load("out")
        eventually(lambda: torchrun.poll() is not None or job.report().status == "hung", timeout=240)
        log = Path("torchrun.log").read_text()
        assert args or torchrun.poll() == 0, log
        return job.report()


@pytest.mark.parametrize("run", [launched, recorded])
def test_a_correct_job_has_no_finding(program, run):
    report = run()
    ok(report)
    assert report.notes == []


@pytest.mark.parametrize("run", [launched, recorded])
def test_a_bug_is_found_on_the_users_line(program, run):
    check_the_bug(run("--bug"))


@pytest.mark.parametrize(
    ("program", "launcher", "args"),
    [
        (TRAINER, "torchrun", ["--bug"]),
        (ACCELERATE, "accelerate", []),
        (LIGHTNING, "python", []),
        (LIGHTNING.replace('"ddp"', '"ddp_spawn"'), "python", ["--bug"]),
    ],
    ids=["trainer", "accelerate-launch", "lightning-ddp", "lightning-ddp-spawn"],
)
def test_a_frameworks_own_command_is_watched(program, launcher, args):
    Path("train.py").write_text("import loopback\n" + COMMON + program)
    starts = {"torchrun": torchrun(), "accelerate": [*ACCELERATE_LAUNCH, free_port()], "python": [sys.executable]}
    job = watch([*starts[launcher], "train.py", *args])
    report = job.wait()
    if args:
        check_the_bug(report)
    else:
        assert len(ok(report)) == 2 and report.notes == [] and list(job.collectives())


def test_a_metric_that_lightning_syncs_after_the_epoch_is_traced_to_its_log_call():
    program = LIGHTNING.replace("sync_dist=True", "on_step=False, on_epoch=True, sync_dist=True")
    Path("train.py").write_text(COMMON + program + ENDING)
    report = launched("--bug")
    check_the_bug(report)
    assert "`self.log`" in report.findings[0].summary and "the metric 'loss'" in report.findings[0].evidence


def check_the_bug(report):
    assert report.status in ("hung", "failed"), report
    finding, (line,) = report.findings[0], marked_lines()
    assert finding.rule == "conditional-collective" and 0 in finding.ranks, report
    assert f"train.py:{line}" in finding.summary and "not BUG" in str(finding), report
    assert {at.file for at in finding.locations} == {"train.py"}, report
