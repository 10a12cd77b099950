"""Rich output from a cell, in Jupyter's format, without importing IPython."""

import base64
import builtins
import io
import json
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

from distdebug.rank.protocol import Bundle
from distdebug.rank.shipping import safe_repr

_METHODS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
}


class Displays:
    """Collects what one cell shows."""

    def __init__(self, source: str) -> None:
        self._bundles: list[Bundle] = []
        self._figures: list[Any] = []
        vars(builtins)["display"] = self.show
        if "IPython" in source:  # its own `display` has no notebook to talk to here
            with suppress(ImportError):
                vars(import_module("IPython.display"))["display"] = _display

    def show(self, *values: Any, **_options: Any) -> None:
        self._figures += filter(_is_figure, values)
        self._bundles += map(_bundle, values)

    def finish(self) -> list[Bundle]:
        """Everything shown, and pyplot's open figures, as the inline backend shows them."""
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            figures = map(pyplot.figure, pyplot.get_fignums())
            self.show(*(figure for figure in figures if figure not in self._figures))
            pyplot.close("all")
        return self._bundles


def _display(*values: Any, **options: Any) -> None:
    vars(builtins)["display"](*values, **options)


def _is_figure(value: Any) -> bool:
    figures = sys.modules.get("matplotlib.figure")
    return figures is not None and isinstance(value, figures.Figure)


def _bundle(value: Any) -> Bundle:
    found: Bundle = {}
    if _is_figure(value):
        picture = io.BytesIO()
        value.savefig(picture, format="png", bbox_inches="tight")
        found["image/png"] = picture.getvalue()
    elif not isinstance(value, type):
        found = _call(value, "_repr_mimebundle_", include=None, exclude=None) or {}
        found = {**{mime: _call(value, method) for mime, method in _METHODS.items()}, **found}
    bundle = {"text/plain": safe_repr(value)}
    for mime, data in found.items():
        if data is not None and "jupyter.widget" not in mime:  # a widget's model would live on the rank
            with suppress(TypeError, ValueError):
                encoded = base64.b64encode(data).decode() if isinstance(data, bytes) else data
                bundle[mime] = json.loads(json.dumps(encoded))
    return bundle


def _call(value: Any, method: str, **options: Any) -> Any:
    try:
        result = getattr(type(value), method)(value, **options)
    except Exception:
        return None
    return result[0] if isinstance(result, tuple) else result  # the second item is metadata
