"""The IPython shell that runs `%%ranks` cells in a rank. What it displays goes to the notebook as it happens."""

import ast
import base64
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from tokenize import TokenError
from typing import Any

from IPython.core.compilerop import CachingCompiler
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display
from IPython.lib.pretty import pretty
from traitlets.config import Config

from distdebug.rank.output import log_size
from distdebug.rank.protocol import Cleared, Shown
from distdebug.text.syntax import is_python, keeping_lines, leading_blank_lines
from distdebug.text.words import printable

_MAGICS_WITH_CODE = ("time", "timeit", "prun", "capture")


class _Publisher(DisplayPublisher):
    def publish(
        self, data: Any, metadata: Any = None, *, transient: Any = None, update: bool = False, **_: Any
    ) -> None:
        bundle, metadata = json.loads(printable(json.dumps([data, metadata or {}], default=_text, ensure_ascii=False)))
        self.shell.send(Shown(log_size(), bundle, metadata, (transient or {}).get("display_id"), update))

    def clear_output(self, wait: bool = False) -> None:
        self.shell.send(Cleared(log_size(), wait))


def _text(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else repr(value)


class _LastExpression(DisplayHook):
    """Displays a cell's value. IPython's own hook would also store it, and so keep its tensors alive."""

    def __call__(self, value: Any = None) -> None:
        if value is not None and not self.quiet():
            self.fill_exec_result(value)
            display(value)

    def quiet(self) -> bool:
        with suppress(SyntaxError, TokenError):  # the body of a cell magic need not be Python
            return bool(self.semicolon_at_end_of_expression(self.shell.compile.source))
        return False


class _Compiler(CachingCompiler):
    """Compiles a cell, and the body of a cell magic in it, under the name that the notebook gave the cell."""

    filename = source = ""

    def cache(self, transformed_code: str, number: int = 0, raw_code: str | None = None) -> str:
        is_ours = raw_code is not None and self.source.endswith(raw_code.lstrip("\n"))
        return self.filename if is_ours else super().cache(transformed_code, number, raw_code)

    def __call__(self, tree: Any, filename: str, symbol: str, **options: Any) -> Any:
        # The code of a line magic begins on line 1, whereas `run_cell_magic` gives a body its real lines.
        if filename.startswith("<timed") and any(getattr(node, "lineno", 1) > 1 for node in ast.walk(tree)):
            filename = self.filename
        return super().__call__(tree, filename, symbol, **options)


class RankShell(InteractiveShell):
    send: Callable[[Shown | Cleared], None]
    system = InteractiveShell.system_raw  # the command inherits the rank's log, and needs no terminal
    _error: BaseException | None = None

    def run(self, source: str, filename: str) -> Any:
        """Run a cell, and return the value of its last expression. Unlike `run_cell`, this raises its error."""
        self.compile.filename, self.compile.source = filename, source
        try:
            result = self.run_cell(source)
            if error := self._error or result.error_in_exec or result.error_before_exec:
                raise error
            return result.result
        finally:
            self._error = self.last_execution_result = None

    def transform_cell(self, raw_cell: str) -> str:
        return raw_cell if is_python(raw_cell) else keeping_lines(raw_cell, super().transform_cell)

    def run_cell_magic(self, magic_name: str, line: str, cell: str) -> Any:
        if magic_name in _MAGICS_WITH_CODE:
            cell = "\n" * (leading_blank_lines(self.compile.source) + 1) + cell
        return super().run_cell_magic(magic_name, line, cell)

    def showtraceback(self, exc_tuple: Any = None, *_args: Any, **_options: Any) -> None:
        """Keep the error for the report. Some magics only show theirs, and then return as if all were well."""
        self._error = self._error or (exc_tuple or sys.exc_info())[1]

    def showsyntaxerror(self, *_args: Any, **_options: Any) -> None:
        self.showtraceback()

    def show_usage_error(self, error: UsageError) -> None:
        self._error = self._error or error

    # What a rank leaves out, so that its program runs as it would without IPython.

    def init_user_ns(self) -> None:
        before = dict(self.user_ns)
        super().init_user_ns()
        for name in [name for name in self.user_ns if not name.startswith("_")]:  # such as `In`, `exit` and `open`
            del self.user_ns[name]
        self.user_ns.update(before)

    def init_builtins(self) -> None:
        super().init_builtins()
        for name in ("exit", "quit"):  # IPython would hide Python's own
            del self.builtin_trap.auto_builtins[name]

    def init_prompts(self) -> None:
        """Lightning refuses to use DDP if `sys.ps1` is set."""

    def init_virtualenv(self) -> None:
        pass

    def enable_gui(self, gui: str | None = None) -> None:
        pass

    def _tee(self, channel: str) -> AbstractContextManager[None]:
        """IPython would keep all that is printed in memory."""
        return nullcontext()


def rank_shell(send: Callable[[Shown | Cleared], None]) -> RankShell:
    """Return this process's shell, which shares `__main__` with the rank's other code."""
    if not RankShell.initialized():
        config = Config({"HistoryManager": {"enabled": False}})
        classes = {"display_pub_class": _Publisher, "displayhook_class": _LastExpression, "compiler_class": _Compiler}
        shell = RankShell.instance(config=config, user_module=sys.modules["__main__"], display_page=True, **classes)
        shell.display_formatter.ipython_display_formatter.for_type("ipywidgets.widgets.widget.Widget", _show_widget)
        warnings.filterwarnings("ignore", "To exit: use")
        _plot_inline(shell)
    RankShell.instance().send = send
    return RankShell.instance()


def _plot_inline(shell: RankShell) -> None:
    if os.environ.get("MPLBACKEND", "Agg") != "Agg":
        return
    if "matplotlib" in sys.modules:
        shell.enable_matplotlib("inline")
    else:
        os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"


def _show_widget(widget: Any) -> None:
    """Show a widget, such as tqdm.notebook's bar, as text that follows it. A browser cannot reach a rank's widgets."""
    handle = display({"text/plain": pretty(widget)}, raw=True, display_id=True)

    def update(_change: object) -> None:
        handle.update({"text/plain": pretty(widget) if widget.comm else ""}, raw=True)

    for part in _parts(widget):
        part.observe(update)


def _parts(widget: Any) -> Iterator[Any]:
    yield widget
    for child in getattr(widget, "children", ()):
        yield from _parts(child)
