"""`verify` on programs of other shapes: frameworks, a transformer, two optimizers and a closure."""

from pathlib import Path

import pytest
from helpers import GLOO, SUPPORT, agrees, check

import distdebug

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

DATA = """\
import sys, torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
BUG = "--bug" in sys.argv
torch.manual_seed(0)
data = [{"x": torch.rand(4), "labels": torch.rand(1)} for _ in range(64)]
"""
TRAINER = """
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
texts = torch.randint(50, (64, 12))
data = [{"input_ids": text, "labels": text.where(torch.rand(12) < 0.7, -100)} for text in texts]
model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=12, n_embd=16, n_layer=1, n_head=2))
args = TrainingArguments(
    "checkpoints", use_cpu=True, ddp_backend="gloo", per_device_train_batch_size=2, gradient_accumulation_steps=2,
    warmup_steps=2, report_to=[], disable_tqdm=True, average_tokens_across_devices=not BUG,
)
Trainer(model, args, train_dataset=data).train()  # here
"""
ACCELERATE = """
from accelerate import Accelerator
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model = nn.Linear(4, 1)
optimizer = torch.optim.AdamW(model.parameters(), 0.1)
length = 20 * (1 if BUG else accelerator.num_processes)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / length)  # here
model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, DataLoader(data, 2, True), schedule)
for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(nn.functional.mse_loss(model(batch["x"]), batch["labels"]))
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
"""
LIGHTNING = """
import os, lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)
    def training_step(self, batch):
        errors = (self.layer(batch["x"]) - batch["labels"]).square()
        return errors.mean() * (self.trainer.world_size if BUG else 1)  # here
    def validation_step(self, batch):
        self.layer(batch["x"])
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]
trainer = lightning.Trainer(accelerator="cpu", devices=int(os.environ["WORLD_SIZE"]), strategy="ddp", max_epochs=2)
trainer.fit(Model(), DataLoader(data, 2), DataLoader(data, 16))
"""
GAN = """
generator, critic = DDP(nn.Linear(3, 4)), DDP(nn.Linear(4, 1))
making, judging = torch.optim.Adam(generator.parameters()), torch.optim.SGD(critic.parameters(), 0.1)
torch.manual_seed(rank)
for batch in DataLoader(data, 4, sampler=DistributedSampler(data)):
    fake = generator(torch.randn(len(batch["x"]), 3))
    judging.zero_grad()
    nn.functional.softplus(-critic(batch["x"])).mean().backward()
    nn.functional.softplus(critic(fake.detach())).mean().backward()
    judging.step()
    making.zero_grad()
    (nn.functional.softplus(-critic(fake)).mean() * (world if BUG else 1)).backward()  # here
    making.step()
"""
CLOSURE = """
model = DDP(nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
for batch in DataLoader(data, 4, sampler=DistributedSampler(data)):
    def closure():
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batch["x"]), batch["labels"]) / (world if BUG else 1)  # here
        loss.backward()
        return loss
    optimizer.step(closure)
"""


@pytest.mark.parametrize(
    ("source", "rule"),
    [
        pytest.param(DATA + TRAINER, "mean-of-means", id="trainer"),
        pytest.param(DATA + ACCELERATE, "schedule-differs", id="accelerate"),
        pytest.param(DATA + LIGHTNING, "gradient-scale", id="lightning"),
        pytest.param(GLOO + DATA + GAN, "gradient-scale", id="gan"),
        pytest.param(GLOO + DATA + CLOSURE, "gradient-scale", id="closure"),
    ],
)
def test_a_program_agrees_and_its_bug_is_found(source, rule):
    Path("train.py").write_text(source)
    agrees(distdebug.verify("train.py"))
    check(distdebug.verify("train.py", args=["--bug"]), "ok", rule, [0, 1])


@pytest.mark.parametrize("style", ["ddp", "fsdp2", "tp"])
def test_a_correct_transformer_agrees(style):
    assert "dropout" in agrees(distdebug.verify(SUPPORT / "small_gpt.py", args=[style, "128", "2", "16"]))
