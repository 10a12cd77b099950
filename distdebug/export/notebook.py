"""The repro notebook."""

import base64
import json
from typing import Any

from distdebug.export import rerun
from distdebug.export.contents import Contents
from distdebug.loading import archives
from distdebug.views.markdown import block, prose
from distdebug.views.timeline import Timeline

MARK = "distdebug_repro"
"""The key in a notebook's metadata that marks it as a repro, which an export may overwrite."""
Cell = dict[str, Any]


def render(contents: Contents, recording: bytes) -> bytes:
    lists = {"Not included": contents.missing(), "Removed": contents.removed}
    cells = [
        _markdown("# A distributed PyTorch bug", prose(contents.title), prose(str(contents.report))),
        *(_markdown(f"## {heading}", prose("\n".join(lines))) for heading, lines in lists.items() if lines),
        _markdown("## Evidence", *(f"**{heading}**\n\n{block(text)}" for heading, text in contents.evidence().items())),
        _markdown("## Versions and hardware", block(contents.environment())),
        _markdown(
            "## The recording",
            "With distdebug installed, these two cells open the job's dashboard. They run none of its code.",
        ),
        _code(
            "import base64\n\nimport distdebug\n\n"
            f'original = distdebug.load(base64.b64decode("{base64.b64encode(recording).decode()}"))',
            {"tags": [archives.TAG], "jupyter": {"source_hidden": True}},
        ),
        _code("original") | {"outputs": [_picture(contents)]},
    ]
    if contents.recording.provenance.commands:
        advice = (
            "The cells from here on run the job's code, so read them first. The last says if the finding came back."
        )
        cells += [
            _markdown("## Run it again", advice),
            *map(_code, rerun.cells(contents)),
            _code("job.reproduces(original)"),
        ]
    kernel = {"display_name": "Python 3", "language": "python", "name": "python3"}
    notebook = {
        "cells": [{"id": f"cell-{index}", **cell} for index, cell in enumerate(cells)],
        "metadata": {"kernelspec": kernel, "language_info": {"name": "python"}, MARK: 1},
        "nbformat": 4,
        "nbformat_minor": 5,
    }
    return (json.dumps(notebook, indent=1) + "\n").encode()


def _markdown(*paragraphs: str) -> Cell:
    return {"cell_type": "markdown", "metadata": {}, "source": "\n\n".join(paragraphs).splitlines(keepends=True)}


def _code(source: str, metadata: Cell | None = None) -> Cell:
    lines = source.splitlines(keepends=True)
    return {"cell_type": "code", "execution_count": None, "metadata": metadata or {}, "outputs": [], "source": lines}


def _picture(contents: Contents) -> Cell:
    data = {"image/png": contents.picture(), "text/plain": str(Timeline(contents.window))}
    return {"output_type": "display_data", "metadata": {}, "data": data}
