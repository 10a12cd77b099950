"""Debug multi-rank PyTorch jobs: which rank, which of your lines, why, and what to try.

The names in `__all__` are the public interface. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from distdebug._version import __version__ as __version__

if TYPE_CHECKING:
    from distdebug.diagnose.findings import Finding, Location
    from distdebug.errors import RankError, UsageError
    from distdebug.launcher.api import current, launch, start
    from distdebug.launcher.attaching import attach
    from distdebug.launcher.job import Job
    from distdebug.placement import check_placement
    from distdebug.probes.spans import span
    from distdebug.rank.record import record
    from distdebug.recorded import load
    from distdebug.views.report import Report

__all__ = [
    "Finding",
    "Job",
    "Location",
    "RankError",
    "Report",
    "UsageError",
    "attach",
    "check_placement",
    "current",
    "launch",
    "load",
    "record",
    "span",
    "start",
]

# Loaded on first use, because every rank imports this package and needs none of them.
_HOMES = {
    "Finding": "diagnose.findings",
    "Job": "launcher.job",
    "Location": "diagnose.findings",
    "RankError": "errors",
    "Report": "views.report",
    "UsageError": "errors",
    "attach": "launcher.attaching",
    "check_placement": "placement",
    "current": "launcher.api",
    "launch": "launcher.api",
    "load": "recorded",
    "record": "rank.record",
    "span": "probes.spans",
    "start": "launcher.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'distdebug' has no attribute {name!r}")
    return getattr(import_module(f"distdebug.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext distdebug`."""
    shell.register_magics(import_module("distdebug.magics").RankMagics)
