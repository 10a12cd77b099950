"""A recipe, run by itself, makes a call that gives what the notebook's own gave."""

import os
import sys
from functools import partial
from pathlib import Path

import pytest
from IPython.core.interactiveshell import InteractiveShell
from msgspec.structs import replace
from traitlets.config import Config

from distdebug.launcher import repro
from distdebug.recording import environment

BOX = "class Box:\n    def __init__(self, n=0):\n        self.items = [n]"
SHOW = "def work(box=None):\n    return (box or shared).items"
NOTEBOOKS = {
    "class attribute": ["class Config:\n    examples = 4", "def work(): return Config.examples", "Config.examples = 5"],
    "class attribute from a variable": [
        "class Data: pass",
        BOX,
        "rows = Box(1)",
        "Data.rows = rows",
        "rows.items.append(2)",
        "def work(): return Data.rows.items",
    ],
    "class attribute through an instance": [
        "class Data:\n    rows = []",
        "Data().rows.append(3)",
        "def work(): return Data.rows",
    ],
    "future annotations": [
        "from __future__ import annotations",
        "class Node:\n    def next(self) -> Node: ...\ndef work(node: Unknown = None): return Node.__name__",
    ],
    "base names its subclass": [
        "class Base:\n    def make(self): return Child()\nclass Child(Base): pass",
        "def work(): return type(Base().make()).__name__",
    ],
    "timed cell": [f"%%time\n{BOX}", "%time shared = Box(3)", SHOW],
    "launch in a timed cell": [BOX, SHOW, "%%time\nshared = Box(1)\nlaunch(work)\nshared = Box('PRIVATE')"],
    "filled in a loop": [BOX, "shared = Box()\nfor n in range(3):\n    shared.items.append(n)", SHOW],
    "filled by a function": [BOX, "shared = Box()\ndef fill(): shared.items.append(7)", "fill()\nfill()", SHOW],
    "filled through an alias": [BOX, "shared = Box()", "items = shared.items", "items += [4]", SHOW],
    "filled through a loop's variable": [BOX, "shared = Box()", "for it in [shared]: it.items = [9]", SHOW],
    "read by a special method": [
        "class Sized:\n    def __len__(self): return n",
        f"{BOX}\nsized, n = Sized(), 3",
        "size = len(sized)",
        "shared = Box(size)",
        SHOW,
    ],
    "after an earlier job": [
        f"import distdebug\n{BOX}\nshared = Box()",
        "def work():\n    shared.items.sort()\n    return shared.items",
        "def earlier(): distdebug.spawn(work, args=[Box()], nprocs=0)\ntry: earlier()\nexcept ValueError: 'PRIVATE'",
    ],
    "bound by a function": [BOX, "def load():\n    global shared\n    shared = Box(2)", "load()", SHOW],
    "object in args": [BOX, SHOW, "size = 2", "launch(work, args=[Box(size + 1)])"],
    "object in a list of args": [BOX, SHOW, "given = [Box(6)]", "launch(work, args=given)"],
    "object that only its expression makes": ["def work(it): return list(it)", "launch(work, args=[iter('ab')]); 1"],
    "the same in a timed cell": ["def work(it): return list(it)", "%%time\nlaunch(\n    work, args=[iter('ab')]\n)"],
    "object with neither name nor expression": [BOX, SHOW, "launch(*[work], **{'args': [Box(2)]})"],
    "object in kwargs": [BOX, SHOW, "launch(work, kwargs={'box': Box(8)})"],
    "lambda": [BOX, "n = 3", "launch(lambda: Box(n).items)"],
    "partial": [BOX, SHOW, "from functools import partial", "launch(partial(work, Box(5)))"],
    "launch in a loop": [BOX, SHOW, "for n in (1, 2):\n    made = Box(n)\n    launch(work, args=[made])"],
    "launch in a comprehension": [BOX, SHOW, "[launch(work, args=[Box(n)]) for n in (1, 2)]"],
    "launch in a function": [
        BOX,
        "def main(n):\n    box = Box(n)\n    def work():\n        return box.items, n\n    launch(work)",
        "main(4)",
    ],
    "closure": ["def make(n):\n    return lambda: n", "work = make(3)"],
    "redefined": ["def work(): return 'PRIVATE'", "def work(): return 2"],
    "instance of a class that was redefined": [BOX, "shared = Box(1)", BOX.replace("[n]", "[n, n]"), SHOW],
    "variable that changed since": [BOX, "n = 1", "shared = Box(n)", "n = 2", "def work(): return shared.items, n"],
    "failed cell": [BOX, SHOW, "shared = Box(1)\n1 / 0\nshared = Box('PRIVATE')"],
    "failed timed cell": [BOX, SHOW, "%%time\nshared = Box(1)\n1 / 0\nshared = Box('PRIVATE')"],
    "failed assignment": [BOX, SHOW, "shared = Box(1)", "shared = Box(1, 'PRIVATE')"],
    "branch not taken": [BOX, SHOW, "shared = Box(1)", "if not shared:\n    shared = Box(2)"],
    "seed": [BOX, SHOW, "import random", "random.seed(3)", "shared = Box(random.random())"],
    "unseeded value": ["import random\nsizes = [random.random() for _ in range(3)]", "def work(): return sizes"],
    "registry": [
        "KINDS = {}\ndef register(kind):\n    KINDS[kind.__name__] = kind()\n    return kind",
        "@register\nclass First: pass",
        "def work(): return list(KINDS)",
    ],
    "submodule": ["import xml.dom.minidom", "import xml", "def work(): return xml.dom.minidom.Text.__name__"],
    "star import": ["from math import *", "def work(): return floor(2.5)"],
    "one line": [f"{BOX}\n{SHOW}", "a = 'PRIVATE'; shared = Box(1); shared.items.append(2); launch(work)"],
    "looks": [BOX, SHOW, "shared = Box()", "print(shared, 'PRIVATE')\nother = Box('PRIVATE')\nother.items.clear()"],
    "shell output": ["words = !echo a\nwords = list(words)", "def work(): return words"],
    "deleted": [BOX, SHOW, "n = 3\nshared = Box(n)\ndel n"],
    "decorated": ["import functools", "@functools.cache\ndef size(): return n", "n = 2\ndef work(): return size()"],
    "config": [
        "from dataclasses import dataclass\n@dataclass\nclass Config:\n    scale: int = 0",
        "config = Config()",
        "config.scale = 3\ndef work(): return repr(config)",
    ],
}


@pytest.fixture(scope="module")
def shell():
    main, path = sys.modules["__main__"], list(sys.path)
    shell = InteractiveShell.instance(config=Config(HistoryManager={"hist_file": ":memory:"}), colors="nocolor")
    kernel_main = sys.modules["__main__"]
    sys.modules["__main__"] = main
    yield shell, kernel_main
    InteractiveShell.clear_instance()
    sys.path[:] = path


@pytest.fixture
def run(shell, monkeypatch):
    """Runs cells in an emptied IPython. Returns the last recipe, and the result of the call that it describes."""
    shell, main = shell
    monkeypatch.setitem(sys.modules, "__main__", main)

    made = []

    def keep(recipe, **fields):
        """Stands in for the last call in `of_call`, which leaves the cell itself as the caller of that."""
        given = sys._getframe(2).f_locals
        made.append((replace(recipe, **fields), repr(given["function"](*given["args"], **given["kwargs"]))))

    def run(cells):
        made.clear()
        shell.history_manager.reset()
        shell.execution_count = 1
        getattr(shell.history_manager, "exceptions", {}).clear()
        shell.compile.reset_compiler_flags()
        shell.user_ns.clear()
        shell.init_user_ns()
        shell.user_ns.update(__name__="__main__", launch=partial(repro.of_call, args=(), kwargs={}))
        with monkeypatch.context() as patch:
            patch.setattr(repro, "replace", keep)
            for cell in cells:
                shell.run_cell(cell, store_history=True)
        return made[-1] if made else shell.user_ns

    return run


def cells_of(recipe):
    return [*(excerpt.code for excerpt in recipe.excerpts), recipe.code]


def replayed(run, recipe):
    arguments = ", ".join([*recipe.args, *(f"{name}={value}" for name, value in recipe.kwargs.items())])
    return repr(run([*cells_of(recipe), f"result = ({recipe.name})({arguments})"])["result"])


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_recipe_gives_the_same_result(run, name):
    if name.startswith("failed") and not hasattr(InteractiveShell, "_format_exception_for_storage"):
        pytest.skip("IPython 8 does not keep which cells failed")
    cells = NOTEBOOKS[name]
    recipe, result = run(["unused = 'PRIVATE'", *cells, *["launch(work)"] * ("launch(" not in "".join(cells))])
    assert not recipe.caveats and "PRIVATE" not in "".join(cells_of(recipe)), recipe
    assert replayed(run, recipe) == result, recipe


def test_statements_keep_their_cell_and_their_line(run):
    cell = "\n\nimport math\nunused = 1\n\ndef work():  # trains\n    return math.pi\nlaunch(work)\nlater = 2"
    (excerpt,) = run(["1", cell])[0].excerpts
    assert (excerpt.file, excerpt.line) == ("In[2]", 1)
    assert excerpt.code == "import math\n# (left out)\n\ndef work():  # trains\n    return math.pi"


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        (["import threading", "lock = threading.Lock()\nfor n in (1, 0):\n    lock.locked() / n"], "did not finish"),
        (["get_ipython().user_ns['lock'] = iter([])"], "none that ran here shows it"),
    ],
)
def test_what_cannot_be_made_again_is_owned_up_to(run, cells, words):
    (caveat,) = run([*cells, "def work(): return type(lock)", "launch(work)"])[0].caveats
    assert "`lock`" in caveat and words in caveat


def test_modules_that_only_the_notebook_imports_come_along(run, monkeypatch):
    Path("recipe_sizes.py").write_text("SIZE = 3\n")
    Path("recipe_helper.py").write_text("from recipe_sizes import SIZE\n")
    monkeypatch.syspath_prepend(Path.cwd())
    recipe, _ = run([BOX, SHOW, "import recipe_helper\nshared = Box(recipe_helper.SIZE)", "launch(work)"])
    assert sorted(recipe.modules) == ["recipe_helper.py", "recipe_sizes.py"]


def test_variables_that_cells_set_are_recorded_without_secrets(run, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    os.environ["NEVER_NAMED"] = "1"
    run(["import os\nos.environ['MODE'] = 'fast'", "%env SIZE=3", "os.environ.update(MY_TOKEN='abc' * 5)"])
    configured = repro.with_variables(environment.configured({}, {}))
    assert configured.assigned == {"MODE": "fast", "MY_TOKEN": "[removed]", "SIZE": "3"}


def test_a_secret_is_not_written_out_under_another_name(run):
    recipe, _ = run(["api_key = 'open' + 'sesame' * 2", "def work(key): pass", "launch(work, args=[api_key])"])
    assert "sesame" not in repr(recipe)
