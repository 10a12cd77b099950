"""The script that `trial` starts. It runs a repro's cells in IPython, and writes down the last one's verdict."""

import json
import os
import sys
from pathlib import Path


def replay(cells: list[str]) -> tuple[bool, str]:
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    from distdebug.text.words import shorten
    from distdebug.views.reproduction import strictly

    shell = InteractiveShell.instance(config=Config(HistoryManager={"hist_file": ":memory:"}))
    for cell in cells:
        result = shell.run_cell(cell, store_history=True)
        if error := result.error_before_exec or result.error_in_exec:
            start = next((line for line in cell.split("\n") if line.strip() and not line.startswith("#")), "")
            problem = shorten(f"{type(error).__name__}: {error}", 400)
            return False, f"The cell that begins `{shorten(start, 60)}` raised {problem}"
    return strictly(result.result)


if __name__ == "__main__":
    sys.path[0] = ""  # as in a kernel
    folder = Path(sys.argv[1])
    sys.argv[1:] = []
    (folder / "outcome.json").write_text(json.dumps(replay(json.loads((folder / "cells.json").read_text()))))
    os._exit(0)  # without waiting for the job, which the supervisor ends
