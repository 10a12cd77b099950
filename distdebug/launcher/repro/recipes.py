"""Writes the recipe for one call: the user's statements that it depends on, and the values that it was given."""

import ast
import enum
import inspect
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

from distdebug.launcher.repro import effects, history, modules
from distdebug.launcher.repro.dataflow import Dataflow, Step, Variable
from distdebug.launcher.repro.values import Literal, import_of
from distdebug.rank.shipping import namespace
from distdebug.recording.events import Excerpt
from distdebug.recording.sources import OWN_CODE
from distdebug.text import syntax
from distdebug.text.words import printable
from distdebug.views.scrubbing import is_named_secret

_ABSENT = object()


class Writer:
    """Plain data is written as the value that it has now. Anything else is made again by the user's statements."""

    def __init__(self, function: Any = None) -> None:
        stack = list(_outwards(sys._getframe()))
        self._caller = next((it for it in stack if not it.f_code.co_filename.startswith(OWN_CODE)), None)
        self._home = _home(function, stack, self._caller)
        frames = [frame for frame in reversed(stack) if frame.f_globals is self._home]
        self._locals = {name: value for frame in frames for name, value in frame.f_locals.items()}
        self._scope = {**self._home, **self._locals}
        self._statements = list(history.statements(self._home, frames))
        self._add_source_of(function)
        self._flow = Dataflow(self._statements, self._scope)
        self._kept: dict[Step, list[str]] = {step: [] for step in self._flow.future.values()}
        """The steps to repeat. One that cannot be repeated has the assignments that stand in for it."""
        self._seen: set[object] = set()
        self._imports: dict[str, None] = {}
        self._assignments: dict[str, None] = {}
        self.caveats: list[str] = []

    def _add_source_of(self, function: Any) -> None:
        """A cell that was run silently is not in the history, but Python has kept its text."""
        if isinstance(function, types.FunctionType) and function.__globals__ is self._home:
            cell = history.cell_of(inspect.unwrap(function).__code__.co_filename)
            if not any(each.cell.python.strip() == cell.python.strip() for each in self._statements):
                self._statements[:0] = (history.Statement(cell, node) for node in syntax.parse(cell.python).body)

    # What has been written

    def excerpts(self) -> tuple[Excerpt, ...]:
        steps = sorted(self._kept, key=lambda step: step.number)
        imports = [Excerpt("", 1, printable("\n".join(sorted(self._imports))))] if self._imports else []
        return *imports, *history.excerpts([(step.statement, "; ".join(self._kept[step])) for step in steps])

    def assignments(self) -> str:
        return printable("\n".join(self._assignments))

    def modules(self) -> dict[str, str]:
        kept = (step.statement.node for step, replaced in self._kept.items() if not replaced)
        return modules.imported_by([*kept, *map(syntax.parse, self._imports)])

    # Expressions

    @cached_property
    def call(self) -> ast.Call | None:
        """The user's call of distdebug, as they wrote it."""
        caller = self._caller
        return history.running_call(caller) if caller and caller.f_globals is self._home else None

    def expression(self, value: Any) -> str | None:
        """Return source text for a value, and keep what that text needs."""
        if text := self._literal(value):
            return text
        if name := self._name_of(value):
            self._need(name)
            return name
        name = getattr(value, "__name__", "") if callable(value) else ""
        if name and name not in self._scope and (statement := import_of(name, value)):
            self._imports[statement] = None
            return str(name)
        return None

    def by_state(self, value: Any) -> str | None:
        """Return source text for an object that has neither a name nor an expression, from its attributes."""
        return self._literal(value, by_state=True)

    def as_written(self, node: ast.expr) -> str:
        for name in syntax.free_names(node):
            self._need(name)
        return ast.unparse(node)

    def _name_of(self, value: Any) -> str | None:
        names = [name for name, each in self._scope.items() if each is value and name in self._flow.variables]
        own = getattr(value, "__name__", None) if isinstance(value, (type, types.FunctionType)) else None
        if own and self._scope.get(own) is value and (own in names or self._is_local(value) or not names):
            return own
        repeatable = (name for name in names if (step := self._flow.variables[name].last) and step.repeatable)
        return next(repeatable, None)

    def _is_local(self, definition: Any) -> bool:
        return bool(definition.__module__ == self._home.get("__name__"))

    @cached_property
    def _secrets(self) -> set[str]:
        return secrets_among(self._scope)

    def _literal(self, value: Any, *, by_state: bool = False) -> str | None:
        literal = Literal(value, self._name_of, self._secrets, by_state=by_state)
        if literal.text:
            self._imports.update(dict.fromkeys(literal.imports))
            self.caveats += literal.caveats
            for name in literal.names:
                self._need(name)
        return literal.text

    # Variables as they are at the call

    def _need(self, name: str) -> None:
        value = self._scope.get(name, _ABSENT)
        if name in self._seen or value is _ABSENT or (name.startswith("__") and name not in self._flow.variables):
            return
        self._seen.add(name)
        variables = self._flow.lookup(name)
        steps = [variable.last for variable in variables if variable.last]
        is_evident = any(_assigns(step.statement.node, name, value) for step in steps if step.repeatable)
        if not is_evident and not any(each.kind == "import" for each in variables) and (text := self._literal(value)):
            self._assignments[f"{name} = {text}"] = None
            return
        if not (steps and all(step.repeatable for step in steps)) and (statement := import_of(name, value)):
            self._imports[statement] = None
            return
        if not steps:
            self.caveats.append(f"The code that made `{name}`, a {type(value).__name__}: none that ran here shows it.")
        self._check(name, value, steps)
        for variable in variables:
            self._need_variable(variable)
        if isinstance(value, type) and self._is_local(value) and not issubclass(value, (enum.Enum, tuple)):
            self._pin_attributes(name, value)

    def _need_variable(self, variable: Variable) -> None:
        if variable not in self._seen:
            self._seen.add(variable)
            self._keep(variable, variable.last)
            for name in sorted({name for actions in variable.later for name in actions.reads}):
                self._need(name)
            for part in variable.holds:
                self._need_variable(part)

    def _pin_attributes(self, name: str, kind: type) -> None:
        """A class's attributes can be changed in ways that no text shows, as through an instance."""
        for attribute, value in vars(kind).items():
            if attribute.startswith("__") or attribute == "_abc_impl":
                continue
            nodes = (node for step in self._kept for node in ast.walk(step.statement.node))
            if not any(_assigns(node, attribute, value) for node in nodes) and (text := self._literal(value)):
                self._assignments[f"{name}.{attribute} = {text}"] = None

    def _check(self, name: str, value: Any, steps: list[Step]) -> None:
        """Own up where the statements would give a name another meaning than it has."""
        if self._home.get(name, value) is not value:
            self.caveats.append(f"The global `{name}`: a local variable of that name takes its place.")
        for statement in (step.statement for step in steps if isinstance(step.statement.node, ast.FunctionDef)):
            code = getattr(inspect.unwrap(value), "__code__", None)
            if code is None or code.co_name != getattr(statement.node, "name", ""):
                continue
            if (source := history.cell_of(code.co_filename).python.strip()) and (
                source not in statement.cell.python or code.co_firstlineno > statement.first_line
            ):
                self.caveats.append(f"The `{name}` that the job ran: the one at {statement.place} is another.")

    # The statements that lead up to them

    def _keep(self, variable: Variable, step: Step | None) -> None:
        pending = [(variable, step)]
        while pending:
            variable, step = pending.pop()
            if step is None or (variable, step) in self._seen:
                continue
            self._seen.add((variable, step))
            if step.repeatable:
                pending += () if step in self._kept else step.inputs.items()
                self._kept[step] = []
            elif text := self._stand_in(variable, step):
                self._kept.setdefault(step, []).append(f"{variable.name} = {text}")
            else:
                pending.append((variable, step.inputs.get(variable)))
                self._own_up(variable, step)

    def _stand_in(self, variable: Variable, step: Step) -> str | None:
        """Return the present value of a variable, if it is still what a step that cannot be repeated left."""
        name = variable.name
        if variable.last is not step or self._flow.variables.get(name) is not variable or name not in self._scope:
            return None
        value = self._scope[name]
        return (variable not in step.inputs and self.expression(value)) or self.by_state(value)

    def _own_up(self, variable: Variable, step: Step) -> None:
        if variable.name.isidentifier() and (variable.kind == "data" or variable.name in _binds(step)):
            why = "it runs a job or a command, or asks for input" if step.statement.finished else "it did not finish"
            self.caveats.append(f"What {step.statement.place} did to `{variable.name}`: {why}, and is not run again.")


def secrets_among(variables: Mapping[str, Any]) -> set[str]:
    """Return the strings in variables with a secret's name. Written out as values, they would lose that name."""
    return {it for name, it in variables.items() if type(it) is str and is_named_secret(name, it)}


def _binds(step: Step) -> set[str]:
    return effects.of(step.statement.node).binds


def _assigns(node: ast.AST, name: str, value: Any) -> bool:
    """Whether a statement plainly gives this value to a variable or an attribute of this name."""
    if not isinstance(node, (ast.Assign, ast.AnnAssign)) or node.value is None:
        return False
    target = node.targets[0] if isinstance(node, ast.Assign) else node.target
    pairs: Iterable[tuple[ast.expr, ast.expr]] = [(target, node.value)]
    if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
        pairs = zip(target.elts, node.value.elts, strict=False)
    for each, source in pairs:
        if name in (getattr(each, "id", None), getattr(each, "attr", None)):
            try:
                written = ast.literal_eval(source)
                return type(written) is type(value) and repr(written) == repr(value)
            except (ValueError, TypeError):
                return False
    return False


def _outwards(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    """Yield the callers of `frame`. Keeping its own would be a cycle, which keeps the user's tensors alive."""
    while frame and (frame := frame.f_back):
        if frame.f_code.co_filename != __file__:
            yield frame


def _home(function: Any, stack: list[types.FrameType], caller: types.FrameType | None) -> dict[str, Any]:
    """Return the globals of the notebook, script or module whose statements made the call's arguments."""
    inner = function.func if isinstance(function, partial) else function
    own = getattr(inspect.unwrap(inner), "__globals__", None) if inner else None
    main = namespace()
    if own is not main and any(frame.f_globals is own for frame in stack):
        return own  # type: ignore[return-value]
    is_users = caller is not None and modules.is_users(caller.f_globals.get("__name__", ""))
    return caller.f_globals if caller and is_users and own is not main else main
