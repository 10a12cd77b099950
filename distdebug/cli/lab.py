"""`distdebug lab`."""

import os
import shutil
import sys
from pathlib import Path

import click

from distdebug.errors import UsageError
from distdebug.text.words import count


def _originals() -> list[Path]:
    """Find the lessons, which a wheel has inside the package and a clone has beside it."""
    package = Path(__file__).parents[1]
    for home in (package / "notebooks", package.parent / "notebooks"):
        if originals := sorted(home.glob("[0-9][0-9]-*.ipynb")):
            return originals
    raise UsageError("This installation of distdebug has no lessons: install it again.")


def copy_notebooks(folder: Path) -> list[Path]:
    """Copy the lessons that the folder lacks. Earlier copies may hold the user's edits, and are left alone."""
    originals = _originals()
    missing = [original for original in originals if not os.path.lexists(folder / original.name)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for original in missing:
            # A copy that was cut short must not get the lesson's name, or it would be kept as an edit.
            partial = folder / f".{original.name}.part"
            shutil.copyfile(original, partial)
            partial.rename(folder / original.name)
    except OSError as error:
        raise UsageError(f"Cannot copy the lessons to {folder}: {error.strerror}.") from None
    if missing:
        click.echo(f"Copied {count(len(missing), 'lesson')} to {folder}.")
    if kept := len(originals) - len(missing):
        click.echo(f"Kept your {count(kept, 'lesson')} in {folder}. Delete one to get a fresh copy next time.")
    return [folder / original.name for original in originals]


@click.command(context_settings={"ignore_unknown_options": True})
@click.option(
    "--folder",
    type=click.Path(file_okay=False, path_type=Path),
    default="distdebug-notebooks",
    show_default=True,
    help="Where to copy the lessons.",
)
@click.option("--ip", type=click.Choice(["127.0.0.1", "::1", "localhost"]), default="127.0.0.1", help="Loopback only.")
@click.argument("jupyter_options", nargs=-1, type=click.UNPROCESSED)
def lab(folder: Path, ip: str, jupyter_options: tuple[str, ...]) -> None:
    """Copy the workshop's lessons to a folder, never over your edits, and open JupyterLab."""
    folder = folder.expanduser()
    first = copy_notebooks(folder)[0]
    # Jupyter finds the kernel, and notebooks find the `distdebug` command, on PATH.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    options = [f"--ServerApp.root_dir={folder.absolute()}", f"--LabApp.default_url=/lab/tree/{first.name}"]
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", f"--ip={ip}", *options, *jupyter_options])
