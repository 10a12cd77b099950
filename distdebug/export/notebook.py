"""The repro notebook."""

import base64
import json
import re
from typing import Any

from distdebug.export import listings, replacing, rerun
from distdebug.export.checking import Outcome
from distdebug.export.contents import Contents
from distdebug.loading import archives
from distdebug.text.controls import all_visible, escaped
from distdebug.views.markdown import block, inline, prose
from distdebug.views.timeline import Timeline

Cell = dict[str, Any]


def code_to_check(contents: Contents, recording: bytes) -> list[str]:
    """Return the cells that Run All runs, but for the dashboard. The last gives the verdict."""
    names = rerun.Names.of(contents)
    cells = (_legible(each.code) for each in rerun.cells(contents))
    return [_loading(names.original, recording), *cells, f"{names.job}.reproduces({names.original})"]


def render(contents: Contents, recording: bytes, missing: list[str], outcome: Outcome) -> bytes:
    names = rerun.Names.of(contents)
    lists = {"Not included": missing, "Removed": contents.removed}
    code = (f"{inline(name)}\n\n{block(text)}" for name, text in listings.near_findings(contents).items())
    started = [f"**How it was started**\n\n{block(call)}"] if (call := rerun.start(contents)) else []
    cells = [
        markdown_cell("# A distributed PyTorch bug", *map(prose, map(str, (contents.title, contents.report, outcome)))),
        *(markdown_cell(f"## {heading}", prose("\n".join(lines))) for heading, lines in lists.items() if lines),
        markdown_cell(
            "## Evidence",
            *started,
            *code,
            *(f"**{heading}**\n\n{block(text)}" for heading, text in contents.evidence().items()),
        ),
        markdown_cell("## Versions and hardware", block(contents.environment())),
        markdown_cell(
            "## The recording",
            "With distdebug installed, these two cells open the job's dashboard. They run none of its code.",
        ),
        recording_cell(names.original, recording),
        code_cell(names.original) | {"outputs": [_picture(contents)]},
    ]
    if contents.recording.provenance.commands:
        advice = (
            "The cells from here on run the job's code, so read them first. The last says if the finding came back."
        )
        cells.append(markdown_cell("## Run it again", advice))
        for each in rerun.cells(contents):
            cells += [markdown_cell(f"{inline(each.origin)}{each.remark}")] * bool(each.origin) + [code_cell(each.code)]
        cells.append(code_cell(f"{names.job}.reproduces({names.original})"))
    return encode(cells, missing, outcome.reproduced)


def encode(cells: list[Cell], missing: list[str], reproduced: bool | None) -> bytes:
    """Return a notebook's file, with the mark by which a later export may replace it."""
    mark = {"reproduced": reproduced, "missing": all_visible(missing), "cells": replacing.of_cells(cells)}
    kernel = {"display_name": "Python 3", "language": "python", "name": "python3"}
    notebook = {
        "cells": [{"id": f"cell-{index}", **cell} for index, cell in enumerate(cells)],
        "metadata": {"kernelspec": kernel, "language_info": {"name": "python"}, replacing.MARK: mark},
        "nbformat": 4,
        "nbformat_minor": 5,
    }
    return (json.dumps(notebook, indent=1) + "\n").encode()


def recording_cell(name: str, recording: bytes) -> Cell:
    """Return a collapsed cell that opens a zipped recording as the variable `name`."""
    return code_cell(_loading(name, recording), {"tags": [archives.TAG], "jupyter": {"source_hidden": True}})


def _loading(name: str, recording: bytes) -> str:
    return (
        "import base64\n\nimport distdebug\n\n"
        f'{name} = distdebug.load(base64.b64decode("{base64.b64encode(recording).decode()}"))'
    )


def markdown_cell(*paragraphs: str) -> Cell:
    return {"cell_type": "markdown", "metadata": {}, "source": "\n\n".join(paragraphs).splitlines(keepends=True)}


def code_cell(source: str, metadata: Cell | None = None) -> Cell:
    lines = _legible(source).splitlines(keepends=True)
    return {"cell_type": "code", "execution_count": None, "metadata": metadata or {}, "outputs": [], "source": lines}


def _legible(code: str) -> str:
    """Escape control characters, so that code which the reader is asked to read cannot look like other code."""
    return escaped(re.sub(r"(?m)^\f+|\r$", "", code))  # these two may stand outside a string


def _picture(contents: Contents) -> Cell:
    data = {"image/png": contents.picture(), "text/plain": str(Timeline(contents.window))}
    return {"output_type": "display_data", "metadata": {}, "data": data}
