"""What every export tells: the finding, its evidence, the code and the machine."""

import ast
import re
import sys
from bisect import bisect_left
from contextlib import suppress
from functools import cached_property
from pathlib import PurePosixPath

from distdebug.export import runs
from distdebug.recording.events import Recipe
from distdebug.recording.folder import Folder
from distdebug.recording.logs import Log
from distdebug.text import syntax
from distdebug.text.words import columns, listing
from distdebug.views import logs, report, stacks
from distdebug.views.collectives import Collectives
from distdebug.views.fsdp import Fsdp
from distdebug.views.mesh import Mesh
from distdebug.views.placement import Placement
from distdebug.views.scrubbing import REMOVED, Scrubber
from distdebug.views.session import Session
from distdebug.views.timeline_data import Window

_VARIABLE_READERS = ("os.environ", "os.environ.get", "os.getenv", "environ", "environ.get", "getenv")
_LOG_ROWS = 40
_MODULE = re.compile(r"(\w+/)*\w+\.py")


class Contents:
    """What goes into an export, all read from the scrubbed copy. `removed` says what scrubbing took out."""

    def __init__(self, copy: Folder, scrubber: Scrubber, logs_are_cut: bool, earlier_seconds: float) -> None:
        self._session = Session(copy)
        self.report = self._session.report()
        self.recording = self._session.recording
        self.title = report.title(self.recording)
        self.removed, self.removals = scrubber.summary(), scrubber.removed
        self.logs_are_cut = logs_are_cut
        self._changed_lines = scrubber.changed_lines
        self._earlier_seconds = earlier_seconds

    def was_scrubbed(self, line: str) -> bool:
        return REMOVED in line or line.strip() in self._changed_lines

    @property
    def seconds(self) -> float:
        """For how long these ranks have run code."""
        return self._earlier_seconds + runs.seconds_of(self.recording)

    @cached_property
    def window(self) -> Window:
        return self._session.window()

    def picture(self) -> str:
        from distdebug.views.figure import png  # here, because matplotlib is slow to import

        return png(self.window)

    def evidence(self) -> dict[str, str]:
        """Return the text of each view that has anything to show, by its heading."""
        recording, ranks = self.recording, self.recording.ranks
        every = self._session.logs()
        ends = {log.rank: _offset_at(log, recording.stopped_at) for log in every if recording.manifest.later_runs}
        tail = "\n".join(row.labelled() for row in logs.page(every, _LOG_ROWS, end=ends).rows)
        texts = {
            "Where each rank was": self.report.status != "ok" and str(stacks.recorded(recording)),
            "Collectives": any(rank.ops for rank in ranks) and str(Collectives(recording)),
            "FSDP": any(rank.fsdp.units for rank in ranks) and str(Fsdp(recording)),
            "Mesh": any(len(mesh.shape) > 1 or mesh.named for it in ranks for mesh in it.meshes)
            and str(Mesh(recording)),
            "Placement": self.gpus and any(rank.placed for rank in ranks) and str(Placement.of(recording)),
            "The end of the logs": tail,
        }
        return {heading: text for heading, text in texts.items() if text}

    @cached_property
    def gpus(self) -> int:
        """The number of GPUs that the job had, or 0 if it used none."""
        counts = [rank.gpus.count for rank in self.recording.ranks if rank.gpus]
        calls = (call for rank in self.recording.ranks for call in rank.calls.values())
        used = {call.device for call in calls if call.device.startswith("cuda")}
        highest = max((int(index) + 1 for device in used if (index := device[5:]).isdigit()), default=0)
        return self.recording.manifest.simulated_gpus or max([*counts, highest])

    @cached_property
    def files(self) -> dict[str, str]:
        """The script and the user's modules, by a relative path from which they can be imported."""
        origin, sources = self.recording.provenance, self.recording.sources
        paths = {
            name.replace(".", "/") + ("/__init__.py" if file.endswith("__init__.py") else ".py"): file
            for name, file in origin.modules.items()
            if all(part.isidentifier() for part in name.split("."))
        }
        recipes = [command.recipe for command in origin.commands]
        paths |= {script_name(recipe.name): recipe.name for recipe in recipes if recipe.kind == "script"}
        paths |= {script_name(file): file for file in self.command_files.values()}
        # Add the files that only ranks other than the first imported, or that ran as __main__.
        rest = [file for file in sources if _MODULE.fullmatch(file) and file not in paths.values()]
        paths = {file: file for file in rest if any(map(_runs_a_module, recipes))} | paths
        in_kernel = {path: text for it in recipes for path, text in it.modules.items() if _MODULE.fullmatch(path)}
        return in_kernel | {path: sources[file] for path, file in sorted(paths.items()) if file in sources}

    @cached_property
    def code(self) -> dict[str, dict[int, str]]:
        """The lines of the user's cells and files by their numbers, under the names that findings use."""
        recipes = [command.recipe for command in self.recording.provenance.commands]
        code: dict[str, dict[int, str]] = {}
        for number, recipe in enumerate(recipes, 1):
            for excerpt in filter(lambda each: each.file, recipe.excerpts):
                lines = code.setdefault(excerpt.file, {})
                lines |= {
                    n: it
                    for n, it in enumerate(excerpt.code.split("\n"), excerpt.line)
                    if n not in lines or _is_code(it)
                }
            if recipe.kind == "cell" and recipe.name:
                code[recipe.name] = _lines(recipe.code)
            elif recipe.code and not recipe.excerpts:
                code[f"Code {number}"] = _lines(recipe.code)
        cited = {at.file for finding in self.report.findings for at in finding.locations}
        included = set(self.files.values())
        for name, text in self.recording.sources.items():
            if text in included or (name in cited and name not in code):
                code[name] = _lines(text)
        known = set(self.recording.sources.values())
        code |= {path: _lines(text) for path, text in self.files.items() if text not in known}
        return {name: lines for name, lines in code.items() if any(line.strip() for line in lines.values())}

    @property
    def has_code(self) -> bool:
        """Whether the recording holds the code that was run."""
        recipes = [command.recipe for command in self.recording.provenance.commands]
        unrecorded = [r for r in recipes if r.kind == "script" and r.name not in self.recording.sources]
        unrecorded += [r for r in recipes if r.kind == "command" and not (self.command_files or _is_inline(r))]
        return bool(recipes) and not unrecorded

    @cached_property
    def command_files(self) -> dict[str, str]:
        """The words of a watched command that name a recorded script, each with that script's file."""
        recipes = (command.recipe for command in self.recording.provenance.commands)
        by_name = {PurePosixPath(file).name: file for file in sorted(self.recording.sources, key=len, reverse=True)}
        words = (word for recipe in recipes if recipe.kind == "command" for word in recipe.args)
        return {word: by_name[name] for word in words if (name := PurePosixPath(word).name) in by_name}

    @cached_property
    def trees(self) -> list[ast.Module]:
        recipes = [command.recipe for command in self.recording.provenance.commands]
        texts = [*(recipe.code for recipe in recipes), *(each.code for recipe in recipes for each in recipe.excerpts)]
        return [*map(syntax.parse, self.files.values()), *map(parse_cell, texts)]

    @cached_property
    def variables_read(self) -> set[str]:
        """The environment variables that the code reads by name."""
        names = set()
        for node in (node for tree in self.trees for node in ast.walk(tree)):
            match node:
                case ast.Subscript(reader, ast.Constant(str(name)), ast.Load()) | ast.Call(
                    reader, [ast.Constant(str(name)), *_]
                ):
                    names |= {name} if ast.unparse(reader) in _VARIABLE_READERS else set()
        return names

    def packages(self) -> list[str]:
        """Return the third-party packages that the code imports."""
        nodes = [node for tree in self.trees for node in ast.walk(tree)]
        names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
        own = {PurePosixPath(path).parts[0].removesuffix(".py") for path in self.files}
        return sorted(
            {name.partition(".")[0] for name in names}
            - own
            - sys.stdlib_module_names
            - {"torch", "distdebug", "IPython"}
        )

    def environment(self) -> str:
        recording, origin = self.recording, self.recording.provenance
        torches = sorted({rank.started.torch for rank in recording.ranks if rank.started})
        names = [gpu.name or "unknown" for sample in recording.samples[:1] for gpu in sample.gpus]
        simulated = recording.manifest.simulated_gpus
        facts = {
            "torch": ", ".join(torches),
            "distdebug": recording.manifest.distdebug,
            **{name: origin.versions.get(name, "") for name in self.packages()},
            **(origin.configured.machine if origin.configured else {}),
            "GPUs": f"{simulated}, simulated" if simulated else listing(names) or str(self.gpus or "none used"),
            **(origin.configured.env if origin.configured else {}),
        }
        return columns([[name, value] for name, value in facts.items() if value], indent="")


def _offset_at(log: Log, t: float) -> int:
    return bisect_left(range(log.size()), t, key=lambda offset: log.times([offset])[0])


def _runs_a_module(recipe: Recipe) -> bool:
    return recipe.kind == "module" or (recipe.kind == "command" and not {"-m", "--module"}.isdisjoint(recipe.args))


def _is_inline(recipe: Recipe) -> bool:
    return _runs_a_module(recipe) or recipe.args[1:2] == ("-c",)


def _lines(text: str) -> dict[int, str]:
    return dict(enumerate(text.rstrip().split("\n"), 1))


def _is_code(line: str) -> bool:
    return bool(line.partition("#")[0].strip())


def script_name(file: str) -> str:
    """Return a safe file name, because it goes into a `%%writefile` and a recording may come from anywhere."""
    return re.sub(r"[^\w.-]", "_", PurePosixPath(file).name).lstrip(".-") or "script.py"


def parse_cell(code: str, *, magics: bool = True) -> ast.Module:
    """Parse code that may hold IPython's magics and shell commands."""
    if (tree := syntax.parse(code)).body or not magics or not re.search(r"[%!?]", code):
        return tree
    from IPython.core.inputtransformer2 import TransformerManager  # here, because it is slow to import

    with suppress(SyntaxError, ValueError, RuntimeError):
        return syntax.parse(TransformerManager().transform_cell(re.sub(r"\A\s*%%(time|capture).*", "", code)))
    return tree
