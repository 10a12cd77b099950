"""Run the lessons and save them with static outputs: `python notebooks/refresh.py [NUMBER ...]`.

Only text and PNG are kept, because that is what GitHub shows, and what JupyterLab shows before a kernel has run.
"""

import base64
import io
import os
import re
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image

import distdebug

FOLDER = Path(__file__).parent
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}
WIDGET = "application/vnd.jupyter.widget-view+json"


def lessons():
    return sorted(FOLDER.glob("[0-9][0-9]-*.ipynb"))


def execute(notebook, folder):
    """Run every cell in a fresh kernel. What the lesson writes goes to `folder`."""
    # Lessons find the `distdebug` command on PATH, as they do under `distdebug lab`.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    client = NotebookClient(notebook, timeout=180, record_timing=False, store_widget_state=False, coalesce_streams=True)
    client.execute(cwd=str(folder), env={**os.environ, "PATH": path})


def scrub(text, folder):
    """Without colours, this machine's paths, or the date in a recording's name."""
    text = re.sub(r"\x1b\[[\d;]*[A-Za-z]", "", text)
    text = re.sub(r"^As of \d.*\n\n", "", text)  # points to a recording that the reader does not have
    roots = {sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib")}
    roots |= {str(folder), str(folder.resolve()), str(Path(distdebug.__file__).parents[1])}
    for root in sorted(roots, key=len, reverse=True):
        text = text.replace(root + os.sep, "")
    return re.sub(r"distdebug-runs/[\w.-]*\w", "distdebug-runs/…", text)


def smaller(png):
    """The plots have few colours, so a palette loses little and saves most of the bytes."""
    file = io.BytesIO()
    picture = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB")
    picture.quantize(128, Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE).save(file, "png", optimize=True)
    return base64.b64encode(file.getvalue()).decode()


def static_outputs(output, folder):
    new = nbformat.v4.new_output
    if output.output_type == "stream":
        yield new("stream", name=output.name, text=scrub(output.text, folder))
    elif WIDGET not in output.data:  # a widget is followed by its static twin
        # A viewer shows one format of an output, so the text and the picture each get their own.
        text = output.data.get("text/plain", "")
        if text and not text.startswith("<Figure"):
            yield new("display_data", {"text/plain": scrub(text, folder)})
        if "image/png" in output.data:
            yield new("display_data", {"image/png": smaller(output.data["image/png"]), "text/plain": "<Figure>"})


def make_static(notebook, folder):
    notebook.metadata = nbformat.from_dict(METADATA)
    for cell in notebook.cells:
        cell.metadata = nbformat.from_dict({"tags": cell.metadata.tags} if cell.metadata.get("tags") else {})
        if cell.cell_type == "code":
            cell.outputs = [static for output in cell.outputs for static in static_outputs(output, folder)]


def refresh(path):
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        execute(notebook, Path(folder))
        make_static(notebook, Path(folder))
    nbformat.write(notebook, path)


def main(numbers):
    known = {path.name[:2]: path for path in lessons()}
    chosen = [number.zfill(2) for number in numbers] or list(known)
    if unknown := [number for number in chosen if number not in known]:
        sys.exit(f"There is no lesson {unknown[0]}. The lessons are {', '.join(known)}.")
    for path in map(known.get, chosen):
        began = time.monotonic()
        refresh(path)
        print(f"{path.name}: {time.monotonic() - began:.0f} s, {path.stat().st_size // 1024} KiB", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
