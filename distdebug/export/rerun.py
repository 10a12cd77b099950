"""The code cells with which a repro notebook runs its job again."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from distdebug.export.contents import Contents, script_name
from distdebug.options import RECORDED, checked
from distdebug.recording.events import Recipe
from distdebug.recording.provenance import Command

FOLDER = "repro-code"
"""The code is written to a folder of its own, so that running the notebook cannot overwrite the original files."""
_PORTABLE = re.compile(r"TORCH_DISTRIBUTED_DEBUG|PYTHONHASHSEED|ENABLE_NCCL_BASE_COLLECTIVES|USE_HUB_KERNELS|FSDP_\w+")
_CODING = re.compile(r"\A((?:.*\n)?[ \t]*#.*?coding[:=][ \t]*)[-\w.]+")


def cells(contents: Contents) -> Iterator[str]:
    commands = contents.recording.provenance.commands
    files = dict(contents.files)
    for recipe in (command.recipe for command in commands if command.recipe.kind == "module"):
        files["run_module.py"] = (
            f"import runpy\n\nrunpy.run_module({recipe.name!r}, run_name='__main__', alter_sys=True)\n"
        )
    if files:
        folders = sorted({str(PurePosixPath(FOLDER, path).parent) for path in files})
        yield (
            f"import os\nimport sys\n\nfor folder in {folders!r}:\n    os.makedirs(folder, exist_ok=True)\n"
            f"sys.path.insert(0, os.path.abspath({FOLDER!r}))"
        )
    for path, text in files.items():
        in_utf8 = _CODING.sub(r"\1utf-8", text)
        yield f"%%writefile {FOLDER}/{path}\n{in_utf8 if text.strip() else '# (empty)'}"
    setup, options = _options(contents)
    launched = not contents.recording.run.cell and len(commands) == 1
    if commands[0].recipe.kind in ("script", "module", "spawn", "command") or launched:
        first, commands = commands[0], commands[1:]
        yield from filter(None, [first.recipe.code])
        function = {"spawn": "spawn", "command": "watch"}.get(first.recipe.kind, "launch")
        yield (
            f"{setup}job = distdebug.{function}({_target(first.recipe, contents)}{options})\n"
            f"job.wait(timeout={_timeout(contents)})"
        )
    else:
        yield f"{setup}job = distdebug.start({len(contents.recording.ranks)}{options})"
    if commands:
        yield "%load_ext distdebug"
    for command in commands:
        if not command.cut_short or command is commands[-1]:
            yield from _command(command, contents)


def _timeout(contents: Contents) -> int:
    """Return how many seconds the repro waits, because a job that had to be interrupted may never end."""
    return 120 + 3 * int(contents.window.total)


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


def _options(contents: Contents) -> tuple[str, str]:
    """Return the lines to put before the call of `launch` or `start`, and the text of its keyword arguments."""
    recording, configured = contents.recording, contents.recording.provenance.configured
    given = configured.options if configured else {}
    options: dict[str, object] = {
        name: given[name] for name in RECORDED if given.get(name) not in (None, checked(name, None))
    }
    if recording.timed_out:
        options.setdefault("hang_timeout", min(recording.timed_out.seconds, 30))
    env = (
        {k: v for k, v in configured.env.items() if k in configured.given or _PORTABLE.fullmatch(k)}
        if configured
        else {}
    )
    texts = [*contents.files.values(), *(command.recipe.code for command in recording.provenance.commands)]
    env |= {"PYTHONBREAKPOINT": "0"} if any("breakpoint()" in text for text in texts) else {}
    env |= {"PYTHONPATH": FOLDER} if any(it.recipe.kind == "command" for it in recording.provenance.commands) else {}
    options |= {"env": env} if env else {}
    options |= {"simulate_gpus": contents.gpus} if recording.manifest.simulated_gpus else {}
    text = "".join(f", {name}={value!r}" for name, value in options.items())
    if not contents.gpus or recording.manifest.simulated_gpus:
        return "import distdebug\n\n", text
    needed = max(contents.gpus, len(recording.ranks)) if recording.manifest.observed else contents.gpus
    fallback = "# The job had real GPUs. Without as many, they are simulated.\n"
    fallback += f"gpus = None if torch.cuda.device_count() >= {needed} else {needed}\n"
    return f"import torch\n\nimport distdebug\n\n{fallback}", f"{text}, simulate_gpus=gpus"


def _command(command: Command, contents: Contents) -> Iterator[str]:
    recipe, some = command.recipe, len(command.ranks) < len(contents.recording.ranks)
    if recipe.kind == "cell" and not command.cut_short:
        ranks = f" {','.join(map(str, command.ranks))}" if some else ""
        yield f"%%ranks{ranks} --no-raise\n" + recipe.code.removeprefix("\n")
        return
    if recipe.kind == "push":
        values = ", ".join(f"{name}={value}" for name, value in recipe.kwargs.items())
        yield f"{recipe.code}\n\njob.push({values})".strip()
        return
    ranks = f", ranks={list(command.ranks)}" if some else ""
    definitions, what = ("", repr(recipe.code)) if recipe.kind == "cell" else (recipe.code, recipe.name)
    yield f"{definitions}\n\njob.run({what}{ranks}, timeout={_timeout(contents)})".strip()
