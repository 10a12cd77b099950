"""What every export tells: the finding, its evidence, the code and the machine."""

import ast
import os
import re
import sys
from functools import cached_property
from pathlib import PurePosixPath

from distdebug.recording.events import Recipe
from distdebug.recording.folder import Folder
from distdebug.recording.logs import without_escapes
from distdebug.text import syntax
from distdebug.text.words import columns, count, listing
from distdebug.views import logs, report, stacks
from distdebug.views.collectives import Collectives
from distdebug.views.fsdp import Fsdp
from distdebug.views.placement import Placement
from distdebug.views.session import Session
from distdebug.views.timeline_data import Window

_DATA_FILE = re.compile(
    r"[^\s{}*%]+\.(csv|tsv|jsonl?|ya?ml|toml|txt|npy|npz|pt|pth|pkl|bin|h5|parquet|safetensors|ckpt)"
)
_LOG_ROWS = 40


class Contents:
    """What goes into an export, all read from the scrubbed copy. `removed` says what scrubbing took out."""

    def __init__(self, copy: Folder, removed: list[str], logs_are_cut: bool) -> None:
        self._session = Session(copy)
        self.report = self._session.report()
        self.recording = self._session.recording
        self.title = report.title(self.recording)
        self.removed = removed
        self.logs_are_cut = logs_are_cut

    @cached_property
    def window(self) -> Window:
        return self._session.window()

    def picture(self) -> str:
        from distdebug.views.figure import png  # here, because matplotlib is slow to import

        return png(self.window)

    def evidence(self) -> dict[str, str]:
        """Return the text of each view that has anything to show, by its heading."""
        recording, ranks = self.recording, self.recording.ranks
        tail = "\n".join(without_escapes(row.labelled()) for row in logs.page(self._session.logs(), _LOG_ROWS).rows)
        texts = {
            "Where each rank was": self.report.status != "ok" and str(stacks.recorded(recording)),
            "Collectives": any(rank.ops for rank in ranks) and str(Collectives(recording)),
            "FSDP": any(rank.fsdp.units for rank in ranks) and str(Fsdp(recording)),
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
        rest = [file for file in sources if re.fullmatch(r"(\w+/)*\w+\.py", file) and file not in paths.values()]
        paths = {file: file for file in rest if any(map(_runs_a_module, recipes))} | paths
        return {path: sources[file] for path, file in sorted(paths.items()) if file in sources}

    @cached_property
    def command_files(self) -> dict[str, str]:
        """The words of a watched command that name a recorded script, each with that script's file."""
        recipes = (command.recipe for command in self.recording.provenance.commands)
        by_name = {PurePosixPath(file).name: file for file in sorted(self.recording.sources, key=len, reverse=True)}
        words = (word for recipe in recipes if recipe.kind == "command" for word in recipe.args)
        return {word: by_name[name] for word in words if (name := PurePosixPath(word).name) in by_name}

    @cached_property
    def _trees(self) -> list[ast.Module]:
        texts = [*self.files.values(), *(command.recipe.code for command in self.recording.provenance.commands)]
        return [syntax.parse(text) for text in texts]

    def packages(self) -> list[str]:
        """Return the third-party packages that the code imports."""
        nodes = [node for tree in self._trees for node in ast.walk(tree)]
        names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
        own = {PurePosixPath(path).parts[0].removesuffix(".py") for path in self.files}
        return sorted(
            {name.partition(".")[0] for name in names} - own - sys.stdlib_module_names - {"torch", "distdebug"}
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

    def missing(self) -> list[str]:
        """Say what someone needs, besides the repro notebook, to run the job again."""
        origin = self.recording.provenance
        recipes = [command.recipe for command in origin.commands]
        strings = [n.value for tree in self._trees for n in ast.walk(tree) if isinstance(n, ast.Constant)]
        strings += [arg.strip("'").rpartition("=")[2] for r in recipes for arg in (*r.args, *r.kwargs.values())]
        data = sorted({text for text in strings if isinstance(text, str) and _names_a_file(text)})
        withheld = (
            [name for name in origin.configured.given if name not in origin.configured.env] if origin.configured else []
        )
        skipped = sum(command.cut_short for command in origin.commands[:-1])
        unrecorded = [r.name for r in recipes if r.kind == "script" and r.name not in self.recording.sources]
        unrecorded += [r.name for r in recipes if r.kind == "command" and not (self.command_files or _runs_a_module(r))]
        sentences = [
            "" if recipes and not unrecorded else "The code that was run: the recording does not hold it.",
            data and f"Files that the code names: {listing(data, 20)}.",
            self.packages() and f"Packages to install: {listing(self.packages(), 20)}.",
            withheld and f"The values of these environment variables: {listing(withheld, 20)}.",
            *(caveat for recipe in recipes for caveat in recipe.caveats),
            skipped and f"{count(skipped, 'earlier cell')} that had to be interrupted.",
            self.logs_are_cut and "The beginnings of long logs. A .zip has them whole.",
        ]
        return [str(sentence) for sentence in dict.fromkeys(filter(None, sentences))]


def _runs_a_module(recipe: Recipe) -> bool:
    return recipe.kind == "module" or (recipe.kind == "command" and not {"-m", "--module"}.isdisjoint(recipe.args))


def script_name(file: str) -> str:
    """Return a safe file name, because it goes into a `%%writefile` and a recording may come from anywhere."""
    return re.sub(r"[^\w.-]", "_", PurePosixPath(file).name).lstrip(".-") or "script.py"


def _names_a_file(text: str) -> bool:
    if (
        not 2 < len(text) < 200
        or text.endswith(".py")
        or text.startswith(("/dev/", "/proc/", "/tmp"))
        or not text.strip("./")
    ):
        return False
    return bool(_DATA_FILE.fullmatch(text)) or text.startswith("~/") or (text.isprintable() and os.path.exists(text))
