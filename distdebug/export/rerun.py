"""The code cells with which a repro notebook runs its job again."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from distdebug.export.case import Case, script_name
from distdebug.recording.events import Recipe
from distdebug.recording.provenance import Command

FOLDER = "repro-code"
"""A folder of its own, so that running the notebook beside the original files does not overwrite them."""
_DEFAULTS = {"start_method": "forkserver", "silent_checks": "sampled"}
_OPTIONS = ("backend", "hang_timeout", "start_method", "silent_checks", "simulate_gpu_memory")
_PORTABLE = re.compile(r"TORCH_DISTRIBUTED_DEBUG|PYTHONHASHSEED|ENABLE_NCCL_BASE_COLLECTIVES|USE_HUB_KERNELS|FSDP_\w+")
_CODING = re.compile(r"\A((?:.*\n)?[ \t]*#.*?coding[:=][ \t]*)[-\w.]+")


def cells(case: Case) -> Iterator[str]:
    commands = case.recording.provenance.commands
    files = dict(case.files)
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
    setup, options = _options(case)
    launched = not case.recording.run.cell and len(commands) == 1
    if commands[0].recipe.kind in ("script", "module") or launched:
        first, commands = commands[0], commands[1:]
        yield from filter(None, [first.recipe.code])
        yield (
            f"{setup}job = distdebug.launch({_target(first.recipe, case)}{options})\n"
            f"job.wait(timeout={_patience(case)})"
        )
    else:
        yield f"{setup}job = distdebug.start({len(case.recording.ranks)}{options})"
    if commands:
        yield "%load_ext distdebug"
    for command in commands:
        if not command.cut_short or command is commands[-1]:
            yield from _command(command, case)


def _patience(case: Case) -> int:
    """A job that was interrupted may never end."""
    return 120 + 3 * int(case.timeline._window.total)


def _target(recipe: Recipe, case: Case) -> str:
    nproc = len(case.recording.ranks)
    if recipe.kind == "function":
        args = f", args=[{', '.join(recipe.args)}]" if recipe.args else ""
        kwargs = ", ".join(f"{name!r}: {value}" for name, value in recipe.kwargs.items())
        return f"{recipe.name}, nproc={nproc}{args}" + (f", kwargs={{{kwargs}}}" if kwargs else "")
    path = f"{FOLDER}/{'run_module.py' if recipe.kind == 'module' else script_name(recipe.name)}"
    return f"{path!r}, nproc={nproc}" + (f", args={list(recipe.args)!r}" if recipe.args else "")


def _options(case: Case) -> tuple[str, str]:
    """The lines before the call, and its keyword arguments."""
    recording, configured = case.recording, case.recording.provenance.configured
    given = configured.options if configured else {}
    options: dict[str, object] = {
        name: given[name] for name in _OPTIONS if given.get(name) not in (None, _DEFAULTS.get(name))
    }
    if recording.timed_out:
        options.setdefault("hang_timeout", min(recording.timed_out.seconds, 30))
    env = (
        {k: v for k, v in configured.env.items() if k in configured.given or _PORTABLE.fullmatch(k)}
        if configured
        else {}
    )
    texts = [*case.files.values(), *(command.recipe.code for command in recording.provenance.commands)]
    env |= {"PYTHONBREAKPOINT": "0"} if any("breakpoint()" in text for text in texts) else {}
    options |= {"env": env} if env else {}
    options |= {"simulate_gpus": case.gpus} if recording.manifest.simulated_gpus else {}
    text = "".join(f", {name}={value!r}" for name, value in options.items())
    if not case.gpus or recording.manifest.simulated_gpus:
        return "import distdebug\n\n", text
    needed = max(case.gpus, len(recording.ranks)) if recording.manifest.observed else case.gpus
    fallback = "# The job had real GPUs. Without as many, they are simulated.\n"
    fallback += f"gpus = None if torch.cuda.device_count() >= {needed} else {needed}\n"
    return f"import torch\n\nimport distdebug\n\n{fallback}", f"{text}, simulate_gpus=gpus"


def _command(command: Command, case: Case) -> Iterator[str]:
    recipe, some = command.recipe, len(command.ranks) < len(case.recording.ranks)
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
    yield f"{definitions}\n\njob.run({what}{ranks}, timeout={_patience(case)})".strip()
