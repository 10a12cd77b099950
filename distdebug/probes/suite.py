"""Finds the probes and installs them. One that does not fit the installed torch is left off, with a note."""

import pkgutil
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from pathlib import Path

import wrapt

from distdebug.probes.base import Context, Probe
from distdebug.recording import events as ev

contexts: list[Context] = []
"""The context of this process, once its probes are installed."""


@cache
def discover() -> dict[str, Exception]:
    """Import every file in the folders of `probes/`. Returns the errors of the files that could not be imported."""
    errors = {}
    for folder in (each.name for each in pkgutil.iter_modules([str(Path(__file__).parent)]) if each.ispkg):
        for file in pkgutil.iter_modules([str(Path(__file__).with_name(folder))]):
            try:
                import_module(f"{__package__}.{folder}.{file.name}")
            except Exception as error:
                errors[file.name] = error
    return errors


def install(context: Context) -> None:
    contexts.append(context)
    for name, error in discover().items():
        context.report_failure(name, error)
    for kind in _subclasses(Probe):
        if kind.name and not (kind.is_silent_check and context.settings.silent_checks == "off"):
            wrapt.register_post_import_hook(partial(_install, context, kind), kind.module)


def begin_run(context: Context, run: int) -> None:
    for text in context.failures:  # notes belong to one run, and these probes are still off
        context.recorder.write(ev.Notice(text))
    context.call(Probe.on_run_start, run)


def _subclasses(base: type[Probe]) -> Iterator[type[Probe]]:
    for kind in base.__subclasses__():
        yield kind
        yield from _subclasses(kind)


def _install(context: Context, kind: type[Probe], _module: object) -> None:
    probe = None
    try:
        probe = context.get(kind)
        probe.install()
        context.set_probes([*context.probes, probe])
    except Exception as error:
        context.report_failure(kind.name, error)
        with suppress(Exception):
            if probe is not None:
                probe.off = True
                probe.patches.close()
