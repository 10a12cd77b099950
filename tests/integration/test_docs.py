"""The manual's examples run, its links resolve, and it leaves out no rule."""

import ast
import inspect
import re
import runpy
import shlex
import sys
from pathlib import Path

import click
import pytest
from harness import ENVIRONMENT, TORCHRUN, free_port
from helpers import FSDP, PRELUDE, ROOT, ok
from IPython.core.interactiveshell import InteractiveShell
from manual import EXAMPLES, FENCE, PAGES, TAKE_SECONDS, advice, example, fixed_example, python_in
from traitlets.config import Config

import distdebug
from distdebug.cli import main
from distdebug.diagnose.registry import RULES


def test_the_table_of_findings_is_up_to_date():
    assert runpy.run_path(ROOT / "docs/generate.py")["filled"]() == PAGES["docs/findings.md"], "run `make docs`"


def test_every_rule_is_in_the_manual_and_has_an_example():
    ids = {rule.id for rule in RULES}
    assert set(re.findall(r"^\| `([\w-]+)` \|", PAGES["docs/findings.md"], flags=re.MULTILINE)) == ids
    assert set(EXAMPLES) == ids
    assert all(python_in(text) or text.strip().startswith("Arises") for text in EXAMPLES.values())


@pytest.mark.parametrize(
    "rule",
    [
        pytest.param(rule, marks=[pytest.mark.slow] * (rule in TAKE_SECONDS))
        for rule, text in EXAMPLES.items()
        if python_in(text)
    ],
)
def test_an_example_gives_its_rule(script, rule):
    source, options = example(rule)
    report = script(source, 3, prelude="", **options).wait()
    assert report.findings and report.findings[0].rule == rule, report
    assert advice(rule) in report.findings[0].hint


@pytest.mark.slow
@pytest.mark.parametrize("rule", [rule for rule, text in EXAMPLES.items() if python_in(text)])
def test_following_the_advice_fixes_an_example(script, rule):
    source, options = fixed_example(rule)
    ok(script(source, 3, prelude="", **options).wait())


TRAINING = """
dist.init_process_group("gloo")
model = DDP(nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in DataLoader(torch.rand(4 + (rank == 2) * UNEVEN, 2) + rank):
    model(batch).sum().backward()
    optimizer.step()
dist.barrier()
"""
SHARDED = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layers = nn.Linear(2, 2), nn.Sequential(*(fsdp2(nn.Linear(2, 2)) for _ in range(4)))
    def forward(self, x):
        return self.layers(self.embed(x))
fsdp2(Net())(torch.ones(2)).sum().backward()
"""
HEALTHY, HUNG = (PRELUDE + TRAINING.replace("UNEVEN", str(uneven)) for uneven in (0, 1))
SCRIPTS = {
    "README.md": HUNG,
    "docs/sharing.md": HUNG,
    "docs/stepping.md": PRELUDE + "dist.init_process_group('gloo')\n" + FSDP + SHARDED,
}
"""The train.py that a page speaks of, where it is not a healthy one."""
SIGNATURES = "docs/reference.md"


@pytest.fixture
def shell(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    # IPython puts its own module in the place of __main__.
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    yield shell
    InteractiveShell.clear_instance()


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * (page in ("docs/launching.md", "docs/guide.md")))
        for page, text in sorted(PAGES.items())
        if python_in(text) and page not in ("docs/examples.md", SIGNATURES)
    ],
)
def test_a_pages_examples_run_in_order(page, shell, capsys, monkeypatch):
    """The reader has a new kernel and a train.py, and nothing else."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", ENVIRONMENT["GLOO_SOCKET_IFNAME"])
    on_loopback = f'watch("{shlex.join(TORCHRUN)} --master-port={free_port()} '
    Path("train.py").write_text(SCRIPTS.get(page, HEALTHY))
    for code in python_in(PAGES[page]):
        shell.run_cell(code.replace('watch("torchrun ', on_loopback), store_history=True).raise_error()
        assert not re.search(r"NameError|SyntaxError", capsys.readouterr().out), code
        if page not in SCRIPTS and "job" in shell.user_ns:
            ok(shell.user_ns["job"].wait())


def test_python_that_is_not_run_is_quoted_from_the_source():
    source = "".join(path.read_text() for path in (ROOT / "distdebug").rglob("*.py"))
    excerpts = [code for text in PAGES.values() for language, code in FENCE.findall(text) if language == "py"]
    assert excerpts and [code for code in excerpts if code not in source] == []


def test_the_manuals_commands_have_only_flags_that_exist():
    scripts = [code for text in PAGES.values() for language, code in FENCE.findall(text) if language == "sh"]
    lines = [line for script in scripts for line in re.findall(r"(?m)(?:^|-m )distdebug (.*)", script)]
    assert lines
    for line in lines:
        name, *words = shlex.split(line, comments=True)
        command = main.get_command(click.Context(main), name)
        command.make_parser(click.Context(command, **command.context_settings)).parse_args(words)


def test_the_reference_has_the_real_signatures():
    lines = [line.partition("#")[0].strip() for code in python_in(PAGES[SIGNATURES]) for line in code.splitlines()]
    for line in filter(None, lines):
        (documented,) = ast.parse(f"def {line.removeprefix('distdebug.')}: ...").body
        real = inspect.signature(getattr(distdebug, documented.name)).parameters
        names = [arg.arg for arg in (*documented.args.args, *documented.args.kwonlyargs)]
        assert names == [name for name in real if name in names], line
        assert documented.args.kwarg or names == list(real), line


def anchors(text):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", text), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCE.sub("", PAGES[page])):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target.read_text())):
            broken.append(link)
    assert broken == []
