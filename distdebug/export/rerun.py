"""The code cells with which a repro notebook runs its job again."""

import ast
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from distdebug.export.contents import Contents, parse_cell, script_name
from distdebug.options import RECORDED, checked
from distdebug.recording.events import Excerpt, Recipe
from distdebug.recording.provenance import Command
from distdebug.text.words import shorten

FOLDER = "repro-code"
"""The code is written to a folder of its own, so that running the notebook cannot overwrite the original files."""
_PORTABLE = re.compile(r"TORCH_DISTRIBUTED_DEBUG|PYTHONHASHSEED|ENABLE_NCCL_BASE_COLLECTIVES|USE_HUB_KERNELS|FSDP_\w+")
_CODING = re.compile(r"\A((?:.*\n)?[ \t]*#.*?coding[:=][ \t]*)[-\w.]+")
_ONE_LOWER = ", whose line 1 is the second of this cell"


@dataclass(frozen=True)
class Cell:
    code: str
    origin: str = ""
    """The user's cell or file that the code is from, as findings name it."""
    remark: str = ""


@dataclass(frozen=True)
class Names:
    """The notebook's own variables, which must not be any of the user's."""

    job: str
    original: str
    gpus: str

    @classmethod
    def of(cls, contents: Contents) -> "Names":
        recipes = [
            command.recipe for command in contents.recording.provenance.commands if command.recipe.kind != "cell"
        ]
        texts = (text for it in recipes for text in (it.code, *(excerpt.code for excerpt in it.excerpts)))
        used = {node.id for text in texts for node in ast.walk(parse_cell(text)) if isinstance(node, ast.Name)}
        return cls(*(f"repro_{name}" if name in used else name for name in ("job", "original", "gpus")))


def cells(contents: Contents) -> Iterator[Cell]:
    commands, names = contents.recording.provenance.commands, Names.of(contents)
    if not commands:
        return
    yield from _files(contents)
    yield from map(Cell, filter(None, [_assignments(contents)]))
    ran: tuple[Excerpt, ...] = ()
    if _is_launched(commands[0]):
        yield from _definitions(commands[0].recipe, ran)
        ran, commands = commands[0].recipe.excerpts, commands[1:]
        yield Cell(f"{_start(contents, names)}\n{names.job}.wait(timeout={timeout(contents)})")
    else:
        yield Cell(_start(contents, names))
    if commands:
        yield Cell("%load_ext distdebug")
    for command in commands:
        if not command.cut_short or command is commands[-1]:
            yield from _definitions(command.recipe, ran)
            ran = command.recipe.excerpts or ran
            yield _command(command, contents, names.job)


def verifying(contents: Contents, steps: int) -> Iterator[Cell]:
    """Yield the cells that run `verify` again on the job that it made this recording of."""
    names = Names.of(contents)
    yield from _files(contents)
    yield from map(Cell, filter(None, [_assignments(contents)]))
    yield from _definitions(contents.recording.provenance.commands[0].recipe, ())
    setup, _, call = _start(contents, names).partition(f"{names.job} = distdebug.launch(")
    yield Cell(f"{setup}distdebug.verify({call.removesuffix(')')}, steps={steps})")


def generated(contents: Contents) -> list[str]:
    """Return the code that does not come from a cell or a file of the user's."""
    return [cell.code for cell in cells(contents) if not cell.origin]


def trees(contents: Contents) -> list[ast.Module]:
    """Return all the code that the notebook runs, in its kernel or on the ranks."""
    return [*contents.trees, *map(parse_cell, generated(contents))]


def start(contents: Contents) -> str:
    """Return the calls that started the job and gave it values, for people to read."""
    commands = contents.recording.provenance.commands
    if not commands:
        return ""
    recipes = [command.recipe for command in commands if command.recipe.kind != "cell"]
    later = [_command(it, contents, "job").code for it in commands[_is_launched(commands[0]) :] if it.recipe in recipes]
    call = _call(contents, "").replace(f"'{FOLDER}/", "'")
    lines = [_assignments(contents), *(it.code for it in recipes if it.excerpts), call, *later]
    return "\n".join(shorten(line, 400) for text in lines for line in text.split("\n") if line)


def timeout(contents: Contents) -> int:
    """Return how many seconds the repro waits, because a job that had to be interrupted may never end."""
    return 120 + 3 * int(contents.seconds)


def _is_launched(command: Command) -> bool:
    return command.launched or command.recipe.kind in ("script", "module", "command")


def _files(contents: Contents) -> Iterator[Cell]:
    files = dict(contents.files)
    for recipe in (each.recipe for each in contents.recording.provenance.commands if each.recipe.kind == "module"):
        files["run_module.py"] = (
            f"import runpy\n\nrunpy.run_module({recipe.name!r}, run_name='__main__', alter_sys=True)\n"
        )
    if files:
        folders = sorted({str(PurePosixPath(FOLDER, path).parent) for path in files})
        yield Cell(
            f"import os\nimport sys\n\nfor folder in {folders!r}:\n    os.makedirs(folder, exist_ok=True)\n"
            f"sys.path.insert(0, os.path.abspath({FOLDER!r}))"
        )
    for path, text in files.items():
        in_utf8 = _CODING.sub(r"\1utf-8", text)
        yield Cell(f"%%writefile {FOLDER}/{path}\n{in_utf8 if text.strip() else '# (empty)'}", path, _ONE_LOWER)


def _assignments(contents: Contents) -> str:
    configured = contents.recording.provenance.configured
    pairs = (
        [[json.dumps(it, ensure_ascii=False) for it in pair] for pair in configured.assigned.items()]
        if configured
        else []
    )
    return "\n".join(["import os\n", *(f"os.environ[{name}] = {value}" for name, value in pairs)]) if pairs else ""


def _definitions(recipe: Recipe, ran: tuple[Excerpt, ...]) -> Iterator[Cell]:
    """Yield the user's cells that a function or a push needs. If they go on from those that `ran`, only the rest."""
    if recipe.kind == "cell":
        return
    for excerpt in recipe.excerpts[len(ran) if recipe.excerpts[: len(ran)] == ran else 0 :]:
        yield Cell(excerpt.code, excerpt.file, f", from line {excerpt.line}" * (excerpt.line > 1))
    if recipe.code:
        yield Cell("# The values that these had when the ranks were sent them.\n" * bool(recipe.excerpts) + recipe.code)


def _start(contents: Contents, names: Names) -> str:
    recording = contents.recording
    if not contents.gpus or recording.manifest.simulated_gpus:
        return f"import distdebug\n\n{names.job} = {_call(contents, '')}"
    needed = max(contents.gpus, len(recording.ranks)) if recording.manifest.observed else contents.gpus
    return (
        "import torch\n\nimport distdebug\n\n# The job had real GPUs. Without as many, they are simulated.\n"
        f"{names.gpus} = None if torch.cuda.device_count() >= {needed} else {needed}\n"
        f"{names.job} = {_call(contents, f', simulate_gpus={names.gpus}')}"
    )


def _call(contents: Contents, more: str) -> str:
    first = contents.recording.provenance.commands[0]
    options = "".join(f", {name}={value!r}" for name, value in _options(contents).items()) + more
    if not _is_launched(first):
        return f"distdebug.start({len(contents.recording.ranks)}{options})"
    function = {"spawn": "spawn", "command": "watch"}.get(first.recipe.kind, "launch")
    return f"distdebug.{function}({_target(first.recipe, contents)}{options})"


def _target(recipe: Recipe, contents: Contents) -> str:
    nproc = len(contents.recording.ranks)
    if recipe.kind == "spawn":
        return f"{recipe.name}, args=[{', '.join(recipe.args)}], nprocs={nproc}"
    if recipe.kind == "command":
        scripts = {word: f"{FOLDER}/{script_name(file)}" for word, file in contents.command_files.items()}
        program, *words = [scripts.get(word, word) for word in recipe.args] or [""]
        # A program's full path is that of another machine.
        return repr([PurePosixPath(program).name if program.startswith(("/", "~")) else program, *words])
    if recipe.kind == "function":
        args = f", args=[{', '.join(recipe.args)}]" if recipe.args else ""
        kwargs = ", ".join(f"{name!r}: {value}" for name, value in recipe.kwargs.items())
        return f"{recipe.name}, nproc={nproc}{args}" + (f", kwargs={{{kwargs}}}" if kwargs else "")
    path = f"{FOLDER}/{'run_module.py' if recipe.kind == 'module' else script_name(recipe.name)}"
    return f"{path!r}, nproc={nproc}" + (f", args={list(recipe.args)!r}" if recipe.args else "")


def variables(contents: Contents) -> dict[str, str]:
    """Return the recorded environment variables that the job is given again."""
    configured = contents.recording.provenance.configured
    if configured is None:
        return {}
    wanted = {*configured.given, *(contents.variables_read - configured.assigned.keys())}
    return {name: value for name, value in configured.env.items() if name in wanted or _PORTABLE.fullmatch(name)}


def _options(contents: Contents) -> dict[str, object]:
    recording, origin = contents.recording, contents.recording.provenance
    given = origin.configured.options if origin.configured else {}
    options: dict[str, object] = {
        name: given[name] for name in RECORDED if given.get(name) not in (None, checked(name, None))
    }
    if recording.timed_out:
        options.setdefault("hang_timeout", min(recording.timed_out.seconds, 30))
    env = variables(contents)
    lines = (line for listing in contents.code.values() for line in listing.values())
    env |= {"PYTHONBREAKPOINT": "0"} if any("breakpoint()" in line for line in lines) else {}
    env |= {"PYTHONPATH": FOLDER} if any(it.recipe.kind == "command" for it in origin.commands) else {}
    options |= {"env": env} if env else {}
    return options | ({"simulate_gpus": contents.gpus} if recording.manifest.simulated_gpus else {})


def _command(command: Command, contents: Contents, job: str) -> Cell:
    recipe, some = command.recipe, len(command.ranks) < len(contents.recording.ranks)
    if recipe.kind == "push":
        values = (f"{k}={v}" if k.isidentifier() else f"**{{{k!r}: {v}}}" for k, v in recipe.kwargs.items())
        return Cell(f"{job}.push({', '.join(values)})")
    # A %%ranks cell is recorded with a blank line in place of the magic.
    was_magic = recipe.kind == "cell" and recipe.code.startswith("\n")
    if recipe.kind == "cell" and not (command.cut_short and parse_cell(recipe.code, magics=False).body):
        ranks = f" {','.join(map(str, command.ranks))}" if some else ""
        code = f"%%ranks{ranks} --no-raise\n" + recipe.code.removeprefix("\n")
        return Cell(code, recipe.name, "" if was_magic else _ONE_LOWER)
    ranks = f", ranks={list(command.ranks)}" if some else ""
    what = repr(recipe.code) if recipe.kind == "cell" else recipe.name
    return Cell(f"{job}.run({what}{ranks}, timeout={timeout(contents)})", recipe.name * (recipe.kind == "cell"))
