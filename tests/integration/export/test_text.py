"""A job's control characters and secrets, on their way to the terminal, the views and the exports."""

import json
import re
import subprocess
import zipfile
from pathlib import Path

import pytest
from harness import free_port
from helpers import GLOO

import distdebug
from distdebug.widgets.dashboard import Dashboard

CONTROLS = "a\x1b]0;title\x07b\x9b2Jc\rd\u202ee\x1b[2Jf\x08g"
RAW = re.compile("\x1b[^[]|\x1b\\[2J|[\x07\x08\x9b\r\u202e]")
PASSWORD, SHORT = "it's a \\ horse", "pw7"
SCRIPT = f"""{GLOO}
import distdebug
TEXT = {CONTROLS!r}  # \u202e
print(sys.argv, *sys.argv, "\\x1b[31m".join(sys.argv[2]), TEXT, os.environ["MASTER_PORT"])
model = nn.ModuleDict({{TEXT: nn.Linear(1, 1)}})
with distdebug.span(TEXT):
    dist.barrier()
if rank:
    raise ValueError(TEXT + " " + sys.argv[2] + " and " + sys.argv[3][-3:])
"""


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """The recording's folder, what the command printed, and the port that it was given."""
    folder, port = tmp_path_factory.mktemp("text"), free_port()
    (folder / "train.py").write_text(SCRIPT)
    flags = ["--nnodes=1", "--nproc", "2", f"--master_port={port}", "--local-ranks-filter=1", "--out", "run"]
    command = ["distdebug", "run", *flags, "train.py", "--password", PASSWORD, f"db.password={SHORT}"]
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert done.returncode == 1, done.stdout
    distdebug.load(folder / "run").note(f"{CONTROLS} {SHORT}")
    return folder / "run", done.stdout.decode(), port


def strings_in(data):
    if isinstance(data, (dict, list, tuple)):
        return "\n".join(map(strings_in, data.items() if isinstance(data, dict) else data))
    return str(data)


def test_run_follows_torchruns_flags(ran):
    path, printed, port = ran
    assert re.search(rf"(?m)^\[1\] .* {port}$", printed) and "[0] " not in printed
    distdebug.load(path).export("a.ipynb")
    assert "PET_MASTER_PORT" not in Path("a.ipynb").read_text()


def test_control_characters_are_shown_as_escapes(ran):
    path, printed, _ = ran
    job = distdebug.load(path)
    report = job.report()
    views = [report, job.logs(), job.stacks(), job.collectives(), job.placement(), job.timeline()]
    dashboard = Dashboard(job._session, {}, None)
    dashboard._update(["summary", *dashboard.shown])
    tabs = [getattr(dashboard, name) for name in ("summary", *dashboard.shown)]
    texts = [printed, repr(job), report.markdown(), report.to_dict(), *report.findings, *views, tabs]
    assert not RAW.findall(strings_in([*texts, *(view._repr_html_() for view in views)]))
    assert r"a\x1b]0;title\x07b\x9b2Jc\rd\u202ee" in report.markdown()


@pytest.mark.parametrize("name", ["a.ipynb", "a.html", "a.json", "a.zip"])
def test_an_export_has_no_control_character_and_no_password(ran, name):
    job = distdebug.load(ran[0])
    job.export(name)
    if name == "a.zip":
        with zipfile.ZipFile(name) as archive:
            members = [archive.read(it).decode() for it in archive.namelist() if it.endswith((".log", "json", "jsonl"))]
        text = "".join(members).replace("\r", "")  # a log keeps these for its progress bars
    else:
        text = Path(name).read_bytes().decode()
        text = re.sub(r"[\w+/]{200,}", "", text if name == "a.html" else strings_in(json.loads(text)))
    assert "ValueError" in text and not RAW.findall(text)
    assert not re.findall(f"horse|{SHORT}", re.sub(r"\x1b\[31m", "", text) + job.report().markdown())
