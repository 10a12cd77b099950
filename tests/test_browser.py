"""Real JupyterLab, in Chromium."""

import re
from pathlib import Path

import pytest
from lab import running_lab
from playwright.sync_api import expect

LAUNCH = """
import os, time, distdebug
def train():
    import torch, torch.distributed as dist
    from tqdm import tqdm
    rank = dist.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    for number in range(250_000):
        print("filler", number)
    for step in tqdm(range(3), desc=f"bar{rank}", mininterval=0):
        model(torch.ones(2)).sum().backward()
    dist.barrier()
    print(f"hello from rank {rank}")
    print("\\x1b[31mred\\x1b[0m <img src=x onerror=alert(1)>")
    while not os.path.exists("go"):
        time.sleep(0.05)
    assert rank != 2, "<b>bad</b> shard"
    dist.barrier()
job = distdebug.launch(train, 4)
job
"""


@pytest.mark.timeout(240)
def test_logs_arrive_while_the_job_runs_and_a_failure_is_explained(workspace):
    with running_lab(workspace, [LAUNCH]) as lab:
        lab.run_cell(0)
        widget = lab.page.locator(".distdebug")
        lines = widget.locator(".dd-text")
        for rank in range(4):
            expect(lines.filter(has_text=f"hello from rank {rank}")).to_have_count(1)
        expect(widget.locator(".dd-status")).to_have_text("running")
        expect(widget.locator(".dd-title")).to_contain_text("4 ranks on gloo")
        assert lines.count() <= 300

        expect(widget.locator(".dd-line", has_text="<img src=x").locator(".dd-gutter")).to_have_text("0-3")
        expect(widget.locator("img")).to_have_count(0)
        expect(lines.get_by_text("red", exact=True)).to_have_css("color", "rgb(224, 72, 76)")

        widget.get_by_role("button", name="3", exact=True).click()
        expect(lines.filter(has_text="hello from")).to_have_text(["hello from rank 3"])
        expect(lines.filter(has_text="bar3")).to_have_text([re.compile("100%")])
        widget.get_by_role("button", name="Earlier lines").click()
        expect(lines.filter(has_text="hello from")).to_have_count(0)
        widget.get_by_label("Follow").check()
        expect(lines.last).to_contain_text("red")
        widget.get_by_label("Search logs").fill("filler 123456")
        expect(lines).to_have_text(["filler 123456"])

        Path("go").touch()
        expect(widget.locator(".dd-headline").first).to_contain_text("rank 2 raised AssertionError: <b>bad</b> shard")
        expect(widget.locator(".dd-status")).to_have_text("failed")
        widget.get_by_role("button", name="Interrupt").click()
        expect(widget.locator(".dd-status")).to_have_text("interrupted")
        Path("go").unlink()
        widget.get_by_role("button", name="Restart").click()
        expect(widget.locator(".dd-status")).to_have_text("running")
        widget.get_by_role("button", name="Close").click()
        expect(widget.locator(".dd-actions")).to_have_text("Restart")
        assert lab.errors == []


STEPPER = """
import distdebug
def train():
    import torch
    from torch.distributed.fsdp import fully_shard
    model = fully_shard(torch.nn.Sequential(*[fully_shard(torch.nn.Linear(8, 8)) for _ in range(3)]))
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(2):
        model(torch.ones(8)).sum().backward()
        optimizer.step()
job = distdebug.launch(train, 2, pause_on="fsdp", env={"CUDA_VISIBLE_DEVICES": ""})
job.fsdp()
"""


@pytest.mark.timeout(240)
def test_clicking_step_changes_the_grid_and_the_slider_goes_back(workspace):
    with running_lab(workspace, [STEPPER]) as lab:
        lab.run_cell(0)
        widget = lab.page.locator(".distdebug")
        first_layer = widget.locator(".dd-grid tr").nth(2).locator(".dd-cell")
        step = widget.get_by_role("button", name="Step", exact=True)
        expect(first_layer).to_have_text(["IDLE", "IDLE"])
        for made in (1, 2):
            step.click()
            expect(widget.locator(".dd-place")).to_have_text(f"transition {made} of {made}")
        expect(first_layer).to_have_text(["FORWARD ●", "FORWARD ●"])
        expect(widget.locator(".dd-sentence")).to_contain_text("Layer 0 gathered its full 288 B")
        expect(widget.locator(".dd-lit")).to_have_text("FORWARD")

        widget.get_by_label("Unit to run to").select_option("0")
        widget.get_by_label("State to run to").select_option("POST_BACKWARD")
        widget.get_by_role("button", name="Run until").click()
        expect(first_layer).to_have_text(["POST_BACKWARD", "POST_BACKWARD"])
        widget.get_by_role("button", name="Next optimizer step").click()
        expect(first_layer).to_have_text(["IDLE", "IDLE"])
        widget.get_by_role("button", name="Resume").click()
        expect(widget.locator(".dd-status")).to_have_text("ok")
        widget.get_by_label("History").fill("2")
        expect(first_layer).to_have_text(["FORWARD ●", "FORWARD ●"])
        assert lab.errors == []
