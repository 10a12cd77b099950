"""Real JupyterLab, in Chromium."""

import re
import subprocess
from pathlib import Path

import nbformat
import pytest
from helpers import eventually
from lab import running_lab
from playwright.sync_api import expect

import distdebug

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


@pytest.mark.slow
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
        for made, control in enumerate((widget.get_by_role("button", name="Run until"), step), 1):
            control.click()
            expect(widget.locator(".dd-place")).to_have_text(f"transition {made} of {made}")
        expect(first_layer).to_have_text(["FORWARD ●", "FORWARD ●"])
        expect(widget.locator(".dd-sentence")).to_contain_text("Layer 0 gathered its full 288 B")
        expect(widget.locator(".dd-lit")).to_have_text("FORWARD")
        expect(widget.locator(".dd-totals")).to_contain_text("720 B")

        widget.get_by_label("Unit to run to").select_option("0")
        widget.get_by_label("State to run to").select_option("POST_BACKWARD")
        widget.get_by_role("button", name="Run until").click()
        expect(first_layer).to_have_text(["POST_BACKWARD", "POST_BACKWARD"])
        widget.get_by_role("button", name="Next optimizer step").click()
        expect(first_layer).to_have_text(["IDLE", "IDLE"])
        widget.get_by_role("button", name="First divergence").click()
        expect(widget.locator(".dd-status")).to_have_text("ok")
        expect(widget.locator(".dd-notes")).to_contain_text("finished without reaching a difference")
        widget.get_by_label("History").fill("2")
        expect(first_layer).to_have_text(["FORWARD ●", "FORWARD ●"])
        widget.get_by_label("History").press("ArrowLeft")
        expect(widget.locator(".dd-place")).to_contain_text("transition 1 of")
        assert lab.errors == []


UNEVEN = """
import threading, distdebug
def train():
    import torch, torch.distributed as dist
    rank = dist.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    print("hello from rank", rank)
    for batch in torch.utils.data.DataLoader(torch.ones(3 + (rank == 2), 2)):
        model(batch).sum().backward()
    with distdebug.span("validation"):
        dist.barrier()
job = distdebug.launch(train, 3, env={"CUDA_VISIBLE_DEVICES": ""})
job
"""
UPDATES_END = """
for thread in threading.enumerate():
    if thread.name == "distdebug dashboard":
        thread.join()
print("no", "more updates")
"""
HEADLINE = "rank 2 ran one batch more than ranks 0-1"


def check_static(html):
    for words in (HEADLINE, "hello from rank 1", 'alt="The timeline of the ranks" src="data:image/png'):
        assert words in html


@pytest.mark.timeout(300)
def test_a_hang_shows_in_every_tab_and_in_the_saved_notebook(workspace):
    with running_lab(workspace, [UNEVEN, UPDATES_END]) as lab:
        page, press = lab.page, lab.page.keyboard.press
        lab.run_cell(0)
        widget = page.locator(".distdebug")
        panel, selected = widget.get_by_role("tabpanel"), widget.get_by_role("tab", selected=True)
        expect(widget.locator(".dd-status")).to_have_text("hung")
        expect(widget.locator(".dd-chip")).to_contain_text(["waits in barrier"] * 2 + ["waits in all_reduce"])
        expect(widget.locator(".dd-blamed b")).to_have_text("2")
        expect(panel).to_contain_text("hello from rank 2")
        expect(page.locator(".dd-static")).to_be_hidden()

        widget.get_by_role("button", name=HEADLINE).click()
        expect(selected).to_have_text("Collectives")
        expect(panel.locator(".dd-marked")).to_contain_text("first divergence")
        for name, words in (("Stacks", "dist.barrier()"), ("FSDP", "No FSDP unit"), ("Placement", "cpu float32")):
            press("ArrowRight")
            expect(selected).to_have_text(name)
            expect(panel).to_contain_text(words)

        press("Home")
        press("ArrowRight")
        expect(panel).to_contain_text("No GPU was found")
        canvas = panel.locator("canvas")

        def last_in_first_lane():
            canvas.hover(position={"x": canvas.bounding_box()["width"] - 9, "y": 35})
            return panel.locator(".dd-tip").text_content()

        eventually(lambda: re.search(r"barrier #\d+.*dist\.barrier\(\).*validation", last_in_first_lane(), re.S))
        for _ in range(4):
            press("Tab")
        expect(canvas).to_be_focused()
        whole = float(canvas.get_attribute("data-seconds"))
        for _ in range(6):
            press("+")
        assert float(canvas.get_attribute("data-seconds")) < whole / 2
        press("0")
        assert float(canvas.get_attribute("data-seconds")) >= whole

        page.set_viewport_size({"width": 700, "height": 1500})
        eventually(lambda: widget.evaluate("node => node.clientWidth < 600 && node.scrollWidth <= node.clientWidth"))
        page.set_viewport_size({"width": 1400, "height": 1500})

        widget.get_by_role("button", name="Close").press("Enter")
        expect(widget.locator(".dd-actions")).to_have_text("Restart")
        lab.run_cell(1)
        expect(page.locator(".jp-Cell").nth(1)).to_contain_text("no more updates")
        expect(page.locator(".jp-Cell").nth(1).locator(".jp-OutputArea-child")).to_have_count(1)
        assert lab.errors == []
        server = page.url.partition("/lab")[0]
        assert [url for url in lab.requests if not url.removeprefix("blob:").startswith(server)] == []

        lab.reopen_without_its_kernel()
        static = page.locator(".dd-static")
        expect(static).to_contain_text(HEADLINE)
        expect(static.locator("img")).to_be_visible()
        expect(page.locator(".jp-Cell").first.locator(".jp-OutputArea-child:visible")).to_have_count(1)
    subprocess.run(["jupyter", "nbconvert", "--to=html", "test.ipynb"], check=True)
    check_static(Path("test.html").read_text())


@pytest.mark.slow
def test_a_notebook_that_nbconvert_executes_shows_how_its_job_ended():
    cells = [nbformat.v4.new_code_cell(code) for code in (UNEVEN, "job.wait();")]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), "test.ipynb")
    subprocess.run(["jupyter", "nbconvert", "--execute", "--to=html", "test.ipynb"], check=True)
    check_static(Path("test.html").read_text())


PAUSING = """
import distdebug
def train():
    import os, time
    breakpoint()
    while not os.path.exists("go"):
        time.sleep(0.05)
    breakpoint()
job = distdebug.launch(train, 14, env={"CUDA_VISIBLE_DEVICES": ""})
job
"""


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_many_ranks_share_a_caption_resume_keeps_the_focus_and_a_lost_kernel_is_noticed(workspace):
    with running_lab(workspace, [PAUSING], theme="JupyterLab Dark") as lab:
        lab.run_cell(0)
        widget = lab.page.locator(".distdebug")
        expect(widget.locator(".dd-crowd p")).to_contain_text(["ranks 0-13: paused at"])
        expect(widget.locator(".dd-chip")).to_have_count(14)
        resume = widget.get_by_role("button", name="Resume")
        resume.press("Enter")
        expect(widget.locator(".dd-status")).to_have_text("running")
        Path("go").touch()
        expect(resume).to_be_focused()
        lab.page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        expect(widget.locator(".dd-notes")).to_contain_text("The kernel is gone")
        expect(widget.locator(".dd-status")).to_have_text("was paused")
        expect(resume).to_have_count(0)
        assert lab.errors == []


FAILS_LATER = """
import os, time, distdebug
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.05)
def train():
    print("needle", *range(1000), sep="\\n")
    wait_for("fail")
    assert os.environ["RANK"] == "0", "bad shard"
job = distdebug.launch(train, 2, env={"CUDA_VISIBLE_DEVICES": ""})
job
"""
BUSY = "print('kernel', 'busy', flush=True); wait_for('free'); os.remove('free')"


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_busy_kernel_and_a_reloaded_page_mislead_nobody(workspace):
    with running_lab(workspace, [FAILS_LATER, BUSY]) as lab:
        page = lab.page
        widget, static = page.locator(".distdebug"), page.locator(".dd-static")
        lab.run_cell(0)
        expect(widget.locator(".dd-text").last).to_have_text("999")

        lab.run_cell(1)
        expect(page.locator(".jp-Cell").nth(1)).to_contain_text("kernel busy")
        widget.get_by_role("button", name="Restart").click()
        expect(widget.locator(".dd-request")).to_contain_text("Restart is waiting for the kernel")
        widget.get_by_label("Search logs").fill("needle")
        expect(widget.locator(".dd-empty")).to_have_text("Only the lines on this page have been searched so far.")
        Path("free").touch()
        expect(widget.locator(".dd-notes")).to_contain_text("Restart was pressed while a cell ran, and was not done")
        expect(widget.locator(".dd-text").first).to_have_text("needle")
        (recording,) = Path("distdebug-runs").glob("2*")
        assert distdebug.load(recording).logs(0).count("needle") == 1
        widget.get_by_label("Search logs").fill("haystack")
        expect(widget.locator(".dd-empty")).to_have_text("No line matches so far.")

        lab.reload()
        expect(widget.locator(".dd-status")).to_have_text("running")
        expect(static).to_contain_text(re.compile(rf"As of \d.*distdebug.load\('{recording}'\).*no verdict yet", re.S))
        Path("fail").touch()
        expect(widget.locator(".dd-status")).to_have_text("failed")
        expect(static).to_contain_text("rank 1 raised")
        lab.save()
        copy = nbformat.read("test.ipynb", 4).cells[0].outputs[-1].data
        assert all("rank 1 raised AssertionError: bad shard" in copy[kind] for kind in ("text/plain", "text/html"))

        lab.run_cell(1)
        expect(page.locator("#jp-main-statusbar")).to_contain_text("| Busy")
        widget.get_by_role("button", name="Interrupt", exact=True).click()
        expect(widget.locator(".dd-request")).to_contain_text("Interrupt is waiting for the kernel")
        Path("free").touch()
        expect(widget.locator(".dd-headline")).to_contain_text("Before the interrupt: rank 1 raised")
        expect(widget.locator(".dd-actions button:enabled")).to_have_text(["Restart", "Close"])
        expect(widget.locator(".dd-blamed")).to_have_css("box-shadow", re.compile(r"rgb\(2\d\d, 1\d\d, 0\)"))
        assert lab.errors == []

        lab.reopen_without_its_kernel()
        expect(static).to_be_visible()
        expect(static).to_contain_text("rank 1 raised AssertionError: bad shard")
