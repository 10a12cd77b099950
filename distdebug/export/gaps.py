"""What someone needs, besides the repro notebook, to run the job again."""

import ast
import os
import re

from distdebug.export import listings, rerun
from distdebug.export.contents import Contents
from distdebug.text.words import count, listing

UNKNOWN = "Something that the finding depends on: it did not come back when the notebook was run."
_DATA_FILE = re.compile(
    r"[^\s{}*%]+\.(csv|tsv|jsonl?|ya?ml|toml|txt|npy|npz|pt|pth|pkl|bin|h5|parquet|safetensors|ckpt)"
)
_SET_FOR_RANKS = re.compile(r"(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|HOME|PATH|USER|PYTHONPATH")


def missing(contents: Contents) -> list[str]:
    commands = contents.recording.provenance.commands
    recipes = [command.recipe for command in commands]
    strings = [n.value for tree in contents.trees for n in ast.walk(tree) if isinstance(n, ast.Constant)]
    strings += [arg.strip("'").rpartition("=")[2] for r in recipes for arg in (*r.args, *r.kwargs.values())]
    data = sorted({text for text in strings if isinstance(text, str) and _names_a_file(text)})
    skipped = sum(command.cut_short for command in commands[:-1])
    sentences = [
        "" if contents.has_code else "The code that was run: the recording does not hold it.",
        data and f"Files that the code names: {listing(data, 20)}.",
        contents.packages() and f"Packages to install: {listing(contents.packages(), 20)}.",
        (withheld := _withheld(contents)) and f"The values of these environment variables: {listing(withheld, 20)}.",
        *(caveat for recipe in recipes for caveat in recipe.caveats),
        skipped and f"{count(skipped, 'earlier cell')} that had to be interrupted.",
        *listings.scrubbed(contents, rerun.generated(contents)),
        contents.logs_are_cut and "The beginnings of long logs. A .zip has them whole.",
    ]
    return [str(sentence) for sentence in dict.fromkeys(filter(None, sentences))]


def _withheld(contents: Contents) -> list[str]:
    """Name the variables that the job was given, or reads and finds here, and that the notebook does not set."""
    configured = contents.recording.provenance.configured
    if configured is None:
        return []
    read = sorted(name for name in contents.variables_read & os.environ.keys() if not _SET_FOR_RANKS.fullmatch(name))
    known = {*rerun.variables(contents), *configured.assigned}
    return [name for name in dict.fromkeys([*configured.given, *read]) if name not in known]


def _names_a_file(text: str) -> bool:
    if (
        not 2 < len(text) < 200
        or text.endswith(".py")
        or text.startswith(("/dev/", "/proc/", "/tmp"))
        or not text.strip("./")
    ):
        return False
    return bool(_DATA_FILE.fullmatch(text)) or text.startswith("~/") or (text.isprintable() and os.path.exists(text))
