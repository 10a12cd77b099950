"""Writes down what a job is given as source code, so that a repro can make it again without a pickle."""

import ast
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import psutil
from msgspec.structs import replace

from distdebug.launcher.repro import history
from distdebug.launcher.repro.recipes import Writer, secrets_among
from distdebug.rank import protocol as p
from distdebug.rank.shipping import namespace
from distdebug.recording.environment import fingerprint
from distdebug.recording.events import Configured, Recipe
from distdebug.text.words import printable
from distdebug.views.scrubbing import REMOVED

_OF_THE_MACHINE = re.compile(r".*(PATH|HOME|_DIR|_CACHE|_VISIBLE_DEVICES|_IFNAME)|TMPDIR|USER|PWD")
_SETS_VARIABLE = re.compile(r"environ(\[.*\] ?=[^=]|\.update|\.setdefault)|magic\('(set_)?env'")
_Locate = Callable[[ast.Call], ast.expr | None]


def of_target(target: p.Target) -> Recipe | None:
    if isinstance(target, p.Function):
        return target.recipe
    if isinstance(target, p.Cell):
        return Recipe("cell", printable(target.label), code=printable(target.source)) if target.source else None
    return target.recipe()


def of_call(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], kind: Literal["function", "spawn"] = "function"
) -> Recipe:
    def write(express: Callable[[Any, str, _Locate], str]) -> Recipe:
        name = express(function, "the function", lambda call: _argument(call, 0, "target", "fn", "code_or_function"))
        position = 1 if kind == "spawn" else None
        positional = (
            express(value, f"args[{index}]", _item(index, position, "args")) for index, value in enumerate(args)
        )
        named = {key: express(value, f"`{key}`", _item(key, None, "kwargs")) for key, value in kwargs.items()}
        return Recipe(kind, name, tuple(positional), named)

    return _recipe(Recipe(kind, "None"), function, write)


def of_push(values: Mapping[str, Any]) -> Recipe:
    def write(express: Callable[[Any, str, _Locate], str]) -> Recipe:
        named = {key: express(value, f"`{key}`", _keyword(key)) for key, value in values.items()}
        return Recipe("push", kwargs=named)

    return _recipe(Recipe("push"), None, write)


def with_variables(configured: Configured) -> Configured:
    """Add the environment variables that the user's cells set, since the ranks inherit them."""
    text, at_start = history.text(namespace()), psutil.Process().environ()
    changed = {name for name, value in os.environ.items() if at_start.get(name) != value and name in text}
    named = {word for line in text.split("\n") if _SETS_VARIABLE.search(line) for word in re.findall(r"\w+", line)}
    names = (named & os.environ.keys()) | {name for name in changed if re.search(rf"\b{re.escape(name)}\b", text)}
    values = {name: os.environ[name] for name in sorted(names) if not _OF_THE_MACHINE.fullmatch(name)}
    own = secrets_among(namespace())
    secrets = own | {values.get(secret.name) for secret in configured.secrets}
    assigned = {name: REMOVED if value in secrets else printable(value) for name, value in values.items()}
    # The recorded code has a stand-in for these, so only their hashes can find them in the logs.
    held = {it: name for name, it in namespace().items() if type(it) is str and it in own and len(it) > 2}
    hashes = (fingerprint(name, it, configured.salt) for it, name in held.items() if printable(it) == it)
    return replace(configured, assigned=assigned, secrets=(*configured.secrets, *hashes))


def _recipe(empty: Recipe, function: Any, write: Callable[[Callable[[Any, str, _Locate], str]], Recipe]) -> Recipe:
    def express(value: Any, what: str, locate: _Locate) -> str:
        if text := writer.expression(value):
            return printable(text)
        if writer.call and (node := locate(writer.call)):
            return printable(writer.as_written(node))
        if text := writer.by_state(value):
            return printable(text)
        writer.caveats.append(f"The code that made {what}, a {type(value).__name__}. None stands in for it.")
        return "None"

    try:
        writer = Writer(function)
        recipe = write(express)
        return replace(
            recipe,
            excerpts=writer.excerpts(),
            code=writer.assignments(),
            modules=writer.modules(),
            caveats=tuple(dict.fromkeys(writer.caveats)),
        )
    except Exception as error:  # the launch must go on, whatever the user's objects do
        return replace(empty, caveats=(printable(f"The job's code, which could not be written down: {error!r}."),))


def _argument(call: ast.Call, position: int | None, *names: str) -> ast.expr | None:
    if position is not None and position < len(call.args):
        starred = any(isinstance(each, ast.Starred) for each in call.args[: position + 1])
        return None if starred else call.args[position]
    return next((each.value for each in call.keywords if each.arg in names), None)


def _keyword(name: str) -> _Locate:
    return lambda call: _argument(call, None, name)


def _item(key: int | str, position: int | None, name: str) -> _Locate:
    """Find the expression for one item of `args` or `kwargs`."""

    def locate(call: ast.Call) -> ast.expr | None:
        match whole := _argument(call, position, name):
            case ast.List(items) | ast.Tuple(items) if not any(isinstance(each, ast.Starred) for each in items):
                return items[int(key)]
            case ast.Dict(keys, values) if all(isinstance(each, ast.Constant) for each in keys):
                return values[[getattr(each, "value", None) for each in keys].index(key)]
        return whole and ast.Subscript(whole, ast.Constant(key), ast.Load())

    return locate
