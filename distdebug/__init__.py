"""Debug multi-rank PyTorch jobs: which rank, which of your lines, why, and what to try.

The names in `__all__` are the public interface. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from distdebug._version import __version__ as __version__

if TYPE_CHECKING:
    from distdebug.api import attach, check_placement, current, diff, launch, load, spawn, start, verify, watch
    from distdebug.diagnose.findings import Finding, Location
    from distdebug.errors import RankError, UsageError
    from distdebug.job import Job
    from distdebug.probes.spans import span
    from distdebug.rank.record import record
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
    "diff",
    "launch",
    "load",
    "record",
    "span",
    "spawn",
    "start",
    "verify",
    "watch",
]

# Imported on first use, because every rank imports this package and needs none of them. The rest are in api.py.
_HOMES = {
    "Finding": "diagnose.findings",
    "Job": "job",
    "Location": "diagnose.findings",
    "RankError": "errors",
    "Report": "views.report",
    "UsageError": "errors",
    "record": "rank.record",
    "span": "probes.spans",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'distdebug' has no attribute {name!r}")
    return getattr(import_module(f"distdebug.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def load_ipython_extension(shell: Any) -> None:
    """Register the magics. `%load_ext distdebug` calls this."""
    import_module("distdebug.notebook.magics").register(shell)
