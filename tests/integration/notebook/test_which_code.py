"""A notebook always knows which job a cell runs on, and which code the ranks have."""

import re

FAILING = "def train():\n    raise KeyError('gone')\njob = distdebug.launch(train)\njob.wait().status"


def write(kernel, name, text):
    kernel.text(f"import pathlib\npathlib.Path({name!r}).write_text({text!r})")


def test_a_cell_says_when_its_job_has_changed_and_how_to_go_back(kernel):
    kernel.text(FAILING)
    status, text, _ = kernel.run("%%ranks\nrank")
    assert status == "error" and text.startswith("This cell runs on `job` (train(): 2 ranks on gloo)")
    assert "finding stays in job.report(run=1)" in text
    assert "Earlier, in train(): ranks 0-1 raised KeyError" in kernel.text("job.report()")
    assert re.search(r"(?s)^Failed: .*raise KeyError", kernel.text("job.report(run=1)"))
    assert re.search(r"\* +\d+ +job +train\(\): 2 ranks on gloo +failed", kernel.text("%distdebug jobs"))
    kernel.text(re.search(r"go back to those: `(.*?)`", text)[1])
    assert kernel.text("%%ranks 2\nrank") == "rank 2: 2"
    kernel.text("%distdebug use job")
    assert kernel.text("distdebug.current() is job") == "True"
    kernel.text("job.close()")
    assert "The last one ran on another job" in kernel.text("%%ranks\nrank")
    assert "job.restart() gives fresh ones" in kernel.run("%distdebug use job")[1]
    assert "not the variable or the number of an open job" in kernel.run("%distdebug use train")[1]
    kernel.text("distdebug.current().restart()")
    assert "restarted since the last cell" in kernel.run("%%ranks\nrank")[1]


def test_ranks_that_lose_their_variable_are_closed_or_listed(kernel):
    kernel.text(FAILING + "\njob")
    assert "which `job` no longer holds" in kernel.text(FAILING)
    kernel.text("kept = [job]")
    assert "`%distdebug stop " in kernel.text(FAILING)
    assert kernel.text("kept[0].eval('1')[0]") == "1"
    kernel.text("distdebug.start(2);")
    stop = re.search(r"`(%distdebug stop \d+)`", kernel.text("distdebug.start(2);"))[1]
    assert "Stopped job" in kernel.text(stop)
    assert len(kernel.text("%distdebug jobs").splitlines()) == 4 + 1


def test_restart_runs_the_latest_code_and_marks_the_logs(kernel):
    kernel.text("SCALE = 1\ndef helper(): return 1\ndef work(f): print('x', end=''); return 'old', SCALE, f()")
    assert kernel.text("job = distdebug.launch(work, args=[helper])\njob.wait().results[0]") == "('old', 1, 1)"
    kernel.text("SCALE = 2\ndef helper(): return 3\ndef work(f): print('y'); return 'new', SCALE, f()")
    assert kernel.text("job.restart()\njob.wait().results[0]") == "('new', 2, 3)"
    assert re.search(r"x\n--- distdebug: the ranks were restarted ---\n(.*\n)*y", kernel.text("print(job.logs(0))"))
    kernel.text("import threading\nSCALE = threading.Lock()")
    assert "runs the old code" in kernel.text("job.restart()\njob.wait()")


def test_an_object_of_a_redefined_class_is_announced(kernel):
    define = "class Net:\n    def value(self): return {}".format
    kernel.text(define(1) + "\nnet = Net()\ndistdebug.current().push(Net=Net)")
    kernel.text(define(1))
    assert kernel.text("%%ranks 0\nNet().value()") == "rank 0: 1"
    kernel.text(define(2))
    assert "has redefined `Net`, but the ranks have the old code" in kernel.text("%%ranks 0\nNet().value()")
    kernel.text("distdebug.current().push(Net=Net)")
    assert kernel.text("%%ranks 0\nNet().value()") == "rank 0: 2"
    assert "has redefined `Net`" in kernel.text("distdebug.launch(lambda it: it.value(), args=[net]).wait()")


def test_an_edited_module_is_reloaded_or_announced(kernel):
    write(kernel, "edited.py", "def value(): return 1")
    assert kernel.text("%%ranks\nfrom edited import value\nvalue()") == "ranks 0-2: 1"
    write(kernel, "edited.py", "def value(): return 2")
    text = kernel.text("%%ranks\nvalue()")
    assert text.startswith("ranks 0-2: 1") and "edited.py has changed, but the ranks still run the old code" in text
    try:
        kernel.text("%load_ext autoreload\n%autoreload 2")
        assert kernel.text("%%ranks\nvalue()") == "ranks 0-2: 2"
        write(kernel, "edited.py", "def value(: return 3")
        assert "reloading it raised SyntaxError" in kernel.text("%%ranks\nvalue()")
        write(kernel, "edited.py", "def value(): return 4 / 0")
        assert "return 4 / 0" in kernel.run("%%ranks\nvalue()")[1]
    finally:
        kernel.text("%autoreload 0")
    kernel.run("%%ranks\n%load_ext autoreload\n%autoreload 2")
    write(kernel, "edited.py", "def value(): return 5")
    assert kernel.text("%%ranks\nvalue()") == "ranks 0-2: 5"


def test_what_was_made_from_old_code_is_announced_until_it_is_made_again(kernel):
    define = (
        "import torch\nclass Block(torch.nn.Module):\n    def forward(self): return {0}\ndef act(): return {0}".format
    )
    kernel.text(define(1) + "\ndistdebug.current().push(Block=Block, step=act)")
    kernel.text("%%ranks\nmodel = torch.nn.Sequential(Block())")
    kernel.text(define(2))
    assert "sends the new one; then make or push `model` again" in kernel.text("%%ranks\nmodel[0]()")
    kernel.text("distdebug.current().push(Block=Block, act=act)")
    text = kernel.text("%%ranks\nmodel[0](), step()")
    assert text.startswith("ranks 0-2: (1, 1)")
    assert "old code: make or push `model` again" in text and "old code: make or push `step` again" in text
    text = kernel.text("%%ranks\nmodel, step = torch.nn.Sequential(Block()), act")
    assert "has replaced what the ranks had of the old `Block`" in text and "have the old code" not in text
    assert kernel.text("%%ranks\nmodel[0](), step()") == "ranks 0-2: (2, 2)"

    write(kernel, "reloaded.py", "VALUE = 1")
    kernel.text("%%ranks\nimport importlib, reloaded")
    write(kernel, "reloaded.py", "VALUE = 2")
    text = kernel.text("%%ranks\nimportlib.reload(reloaded).VALUE")
    assert text.startswith("ranks 0-2: 2") and "has reloaded reloaded.py" in text and "still run" not in text


def test_a_cell_that_looks_for_a_local_variable_is_sent_to_eval(kernel):
    for ending in ("1 / 0", "rank or dist.barrier()"):
        name = f"loss{len(ending)}"
        assert kernel.run(f"%%ranks\ndef train():\n    {name} = 1\n    {ending}\ntrain()")[0] == "error"
        text = kernel.run(f"%%ranks\n{name}")[1]
        assert f"`{name}` was a local variable of train()" in text and f'job.eval("{name}")' in text
    assert "local variable" not in kernel.run("%%ranks\nmistyped")[1]
    assert "division by zero. The job's" in kernel.text("distdebug.current().report()")
