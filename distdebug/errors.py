"""The exceptions that users see. In a notebook they show as a message, without distdebug's frames."""


class UsageError(ValueError):
    """The request cannot be carried out. The message says why in one sentence."""

    def _render_traceback_(self) -> list[str]:
        return [f"\x1b[31mUsageError\x1b[0m: {self}"]


class RankError(RuntimeError):
    """A `%%ranks` cell, or a `spawn` with `join=True`, failed or hung. The message is the report."""

    def _render_traceback_(self) -> list[str]:
        headline, *rest = str(self).splitlines()
        # Bold and not red, because JupyterLab's dark theme would draw that dark red on dark red.
        return [f"\x1b[1m{headline}\x1b[0m", *rest]
