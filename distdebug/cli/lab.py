"""`distdebug lab`."""

import os
import sys
import time
import zlib
from pathlib import Path

import click

from distdebug.errors import UsageError
from distdebug.text.words import count

_SECOND = 10**9


def _originals() -> list[Path]:
    """Find the lessons. A wheel has them inside the package, but a clone in this folder may have newer ones."""
    package = Path(__file__).parents[1]
    clones = [Path("notebooks")] if Path("distdebug").is_dir() else []
    for home in (*clones, package / "notebooks", package.parent / "notebooks"):
        if originals := sorted(home.glob("[0-9][0-9]-*.ipynb")):
            return originals
    raise UsageError("This installation of distdebug has no lessons: install it again.")


def _stamp(content: bytes) -> int:
    """Return the nanoseconds of a fresh copy's modification time, by which it is later known to hold no edits."""
    return zlib.crc32(content) % _SECOND


def _is_wanted(original: Path, copy: Path) -> bool:
    """Tell whether the copy is missing, or is an earlier version that nobody has saved since."""
    if copy.is_symlink() or not copy.is_file():
        return not os.path.lexists(copy)
    content = copy.read_bytes()
    return content != original.read_bytes() and copy.stat().st_mtime_ns % _SECOND == _stamp(content)


def _copy(original: Path, copy: Path) -> None:
    # A copy that was cut short must not get the lesson's name, or it would be kept as an edit.
    partial, content = copy.with_name(f".{copy.name}.part"), original.read_bytes()
    partial.write_bytes(content)
    modified = (int(time.time()) - 1) * _SECOND + _stamp(content)
    os.utime(partial, ns=(modified, modified))
    partial.rename(copy)


def copy_notebooks(folder: Path) -> list[Path]:
    """Bring the folder's lessons up to date, except those that may hold the user's edits."""
    originals = _originals()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        wanted = [original for original in originals if _is_wanted(original, folder / original.name)]
        for original in wanted:
            _copy(original, folder / original.name)
    except OSError as error:
        raise UsageError(f"Cannot copy the lessons to {folder}: {error.strerror}.") from None
    if wanted:
        click.echo(f"Copied {count(len(wanted), 'lesson')} to {folder}.")
    if kept := len(originals) - len(wanted):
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
