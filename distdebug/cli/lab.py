"""`distdebug lab`."""

import os
import shutil
import sys
from pathlib import Path

import click

import distdebug
from distdebug.errors import UsageError


def copy_notebooks(folder: Path) -> list[Path]:
    """Copies that are already there may hold the user's edits, and are left alone."""
    package = Path(distdebug.__file__).parent
    home = package / "notebooks" if (package / "notebooks").is_dir() else package.parent / "notebooks"
    copies = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for notebook in sorted(home.glob("*.ipynb")):
            copies.append(folder / notebook.name)
            if not copies[-1].exists():
                shutil.copyfile(notebook, copies[-1])
    except OSError as error:
        raise UsageError(f"Cannot copy the notebooks to {folder}: {error.strerror}.") from None
    return copies


@click.command(context_settings={"ignore_unknown_options": True})
@click.option(
    "--folder",
    type=click.Path(file_okay=False, path_type=Path),
    default="distdebug-notebooks",
    show_default=True,
    help="Where to copy the notebooks.",
)
@click.argument("jupyter_options", nargs=-1, type=click.UNPROCESSED)
def lab(folder: Path, jupyter_options: tuple[str, ...]) -> None:
    """Copy the example notebooks to a folder, and open JupyterLab on the first."""
    first = copy_notebooks(folder)[0]
    # Jupyter finds the kernel, and notebooks find the `distdebug` command, on PATH.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    options = [f"--ServerApp.root_dir={folder.absolute()}", f"--LabApp.default_url=/lab/tree/{first.name}"]
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", "--ip=127.0.0.1", *options, *jupyter_options])
