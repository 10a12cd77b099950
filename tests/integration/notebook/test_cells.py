"""`%%ranks` cells are IPython cells."""

import re


def test_magics_commands_help_and_await(kernel):
    assert "Wall time" in kernel.text("%%ranks 0\n%time x = rank + 1")
    assert kernel.text("%%ranks 0\nlines = !echo from $rank\nx, lines") == "rank 0: (1, ['from 0'])"
    assert kernel.text("%%ranks\n!echo hello") == "[0-2] hello"
    assert "Applies an affine" in kernel.text("%%ranks 1\nmodel = torch.nn.Linear(1, 1)\nmodel?")
    assert kernel.text("%%ranks\nimport asyncio\nawait asyncio.sleep(0, 5)") == "ranks 0-2: 5"
    status, text, _ = kernel.run("%%ranks\n%no_such_magic")
    assert status == "error" and "no_such_magic` not found" in text


def test_findings_in_cells_with_magics_have_the_editors_lines(kernel):
    status, text, _ = kernel.run("%%ranks\n%%time\nx = 1\nx / (rank - 1)")
    assert status == "error" and re.search(r"In\[\d+\]:4 .* x / \(rank - 1\)", text), text
    status, text, _ = kernel.run("%%ranks\n!true\nif rank:\n    %time dist.barrier()")
    assert status == "error" and re.search(r"`if rank:` at In\[\d+\]:3", text), text
    assert re.search(r"In\[\d+\]:4 +%time dist.barrier\(\)", text), text


def test_the_shell_keeps_nothing_and_leaves_no_trace(kernel):
    assert kernel.text("%%ranks\nexit()\nprint('not reached')") == ""
    kernel.text("%%ranks 0\nimport sys, weakref\nt = torch.ones(1)\nalive = weakref.ref(t)\nt")
    checks = "alive() is None, hasattr(sys, 'ps1'), sorted({'In', 'Out', 'open'} & set(globals()))"
    assert kernel.text(f"%%ranks 0\ndel t\n{checks}") == "rank 0: (True, False, [])"


def test_tab_completes_the_ranks_names(kernel):
    kernel.text("only_in_the_kernel = 1")
    kernel.text("%%ranks 1\nonly_on_a_rank = torch.nn.Sequential()\nonly_on_a_rank.head = torch.nn.Linear(1, 1)")
    assert kernel.complete("%%ranks\nprint(only_") == ["print(only_on_a_rank"]
    assert kernel.complete("%%ranks\nonly_on_a_rank.head.wei") == ["only_on_a_rank.head.weight"]


def test_each_figure_is_shown_in_its_place(kernel):
    cell = "import matplotlib.pyplot as plt\nfor i in range(2): print('plot', i); plt.plot([0, i]); plt.show()"
    _, text, outputs = kernel.run(f"%%ranks 0\n{cell}\nplt.plot([3]);")
    assert len({data["image/png"] for data in outputs if "image/png" in data}) == 3
    assert re.search(r"(?s)plot 0.*<Figure.*plot 1.*<Figure.*<Figure", text)


def test_displays_survive_a_failure_and_a_hang(kernel):
    for fault in ("1 / 0", "rank and dist.barrier()"):
        status, text, _ = kernel.run(f"%%ranks\ndisplay('before')\n{fault}")
        assert status == "error" and "ranks 0-2: 'before'" in text
    lines = kernel.text("%%ranks\n1").splitlines()
    assert [line for line in lines if "[Gloo]" not in line] == ["ranks 0-2: 1"]  # torch 2.9 prints as it connects


def test_displays_are_live_and_can_be_cleared_or_updated(kernel, tmp_path):
    seen = tmp_path / "seen"
    cell = f"""%%ranks
import os
from IPython.display import clear_output
print("first")
display("old")
while not os.path.exists("{seen}"): time.sleep(0.01)
if rank == 0:
    clear_output(wait=True)
    display("a", display_id=True).update("b")
"""
    text = kernel.run(cell, lambda text: "ranks 0-2: 'old'" in text and seen.touch())[1]
    assert text == "[1-2] first\nrank 0: 'b'\nranks 1-2: 'old'"


def test_progress_bars(kernel):
    text = kernel.text("%%ranks 0\nfrom tqdm.notebook import tqdm\nfor _ in tqdm(range(5)): pass")
    assert re.fullmatch(r"rank 0: 100%.* 5/5 .*", text), text
    assert kernel.text("%%ranks 0\nfor _ in tqdm(range(5), leave=False): pass") == ""
    for file in ("sys.stderr", "sys.stdout"):
        text = kernel.text(f"%%ranks 0\nimport sys, tqdm\nfor i in tqdm.tqdm(range(2), file={file}): print('step', i)")
        assert re.fullmatch(r"\[0\] step 0\n\[0\] step 1\n\[0\] 100%.*", text), text


def test_a_comment_does_not_decide_whether_the_value_is_shown(kernel):
    assert kernel.text("%%ranks 0\nrank;  # hidden") == ""
    assert kernel.text("%%ranks 0\nrank  # shown;") == "rank 0: 0"
