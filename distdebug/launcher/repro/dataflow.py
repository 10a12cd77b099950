"""Follows the user's variables through the history, to tell which statements a value depends on.

In doubt a statement counts as changing whatever it can reach: one too many is harmless, and one too few is not.
"""

import ast
import builtins
import re
import types
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from distdebug.launcher.repro import effects
from distdebug.launcher.repro.effects import ANY_NAME, Actions, Call
from distdebug.launcher.repro.history import Statement
from distdebug.launcher.repro.modules import is_users
from distdebug.text import syntax

_SETTINGS = "<settings>"
"""Stands for the seeds and defaults of libraries, on which any later call may depend."""
_SETTER = re.compile(r"(manual_|set_)?seed(_all|_everything)?|set_default_\w+|set_grad_enabled|set_rng_state")
_READING_BUILTINS = frozenset(
    {"print", "display", "len", "repr", "str", "format", "type", "isinstance", "int", "float", "bool", "range"}
    | {"sum", "min", "max", "sorted", "enumerate", "zip", "dir", "help", "id", "round", "abs", "any", "all"}
)
_READING_MODULES = ("matplotlib", "seaborn", "IPython", "pprint", "logging", "json", "pickle", "torch.serialization")
_STARTING_MODULES = ("distdebug.api", "distdebug.job", "torch.multiprocessing.spawn", "getpass", "subprocess")


@dataclass(eq=False)
class Variable:
    """One binding of a name."""

    name: str
    kind: Literal["data", "constant", "definition", "import"] = "data"
    last: "Step | None" = None
    """The latest step that bound or changed it."""
    holds: "set[Variable]" = field(default_factory=set)
    """The variables whose objects it may refer to."""
    later: list[Actions] = field(default_factory=list)
    """What its functions do when they are called."""


@dataclass(eq=False)
class Step:
    statement: Statement
    number: int
    inputs: "dict[Variable, Step | None]"
    """The variables that the statement can reach, each with its latest step before this one."""
    repeatable: bool
    """False if it did not finish, or ran a job or a shell command, or asked the user for something."""


class Dataflow:
    def __init__(self, statements: Iterable[Statement], scope: Mapping[str, Any]) -> None:
        """`scope` has the variables' present values, which tell what a name that is called stands for."""
        self._scope = scope
        self.variables = {name: Variable(name) for name in (_SETTINGS, ANY_NAME)}
        self._submodules: dict[str, set[str]] = {}
        self.future: dict[str, Step] = {}
        """The imports from `__future__`, which hold for every later cell."""
        for number, statement in enumerate(statements):
            self._add(statement, number)

    def lookup(self, name: str) -> list[Variable]:
        """Return the variable that a name stands for now, and the submodules that were imported through it."""
        if (variable := self.variables.get(name)) is None:
            return [self.variables[ANY_NAME]] if name in self._scope and not hasattr(builtins, name) else []
        return [variable, *map(self.variables.__getitem__, self._submodules.get(name, ()))]

    def _reach(self, names: Iterable[str], *, calling: bool) -> set[Variable]:
        found: set[Variable] = set()
        looked_up = set(names)
        new = {variable for name in looked_up for variable in self.lookup(name)}
        while new:
            found |= new
            called = {name for it in new for actions in it.later for name in actions.reads} if calling else set()
            new = set[Variable]().union(*(it.holds for it in new), *map(self.lookup, called - looked_up)) - found
            looked_up |= called
        return found

    def _set_off_by(self, first: Actions) -> list[Actions]:
        """Add what the user's functions do that are called here, or passed to a call. The ranks' calls do not count."""
        acting, seen, asked = [first], set[Variable](), set[str]()
        for actions in acting:
            calls = (call for call in actions.calls if not (self._only_reads(call) or self._starts_something(call)))
            names = {name for call in calls for name in (call.callee[0], *call.arguments)} - asked
            called = self._reach(names, calling=False)
            asked |= names
            acting += (later for variable in called - seen for later in variable.later)
            seen |= called
        return acting

    def _add(self, statement: Statement, number: int) -> None:
        node, does = statement.node, effects.of(statement.node)
        # Even `len(x)` and `x[0]` may run the user's code.
        calling = bool(does.now.calls) or not isinstance(node, (ast.FunctionDef, ast.ClassDef))
        reached = self._reach([*does.now.reads, *[_SETTINGS] * bool(does.now.calls)], calling=calling)
        acting = self._set_off_by(does.now)
        started = any(self._starts_something(call) for actions in acting for call in actions.calls)
        uses_job = any(_is_ours(self._scope.get(name)) for name in does.now.reads)
        names = {name for actions in acting for name in self._changed_by(actions)}
        if names & does.binds and not isinstance(node, ast.AugAssign):  # as in `for row in rows: row.clear()`
            names |= {name for name in does.now.reads if self._kind(name) == "data"}
        changed = self._with_parts(self.variables.setdefault(name, Variable(name)) for name in names)
        rebound = {self.variables[name] for name in does.binds if name in self.variables}
        certain = does.certain and statement.finished
        kept = {variable for variable in rebound if not certain or variable.name == ANY_NAME}
        inputs = {variable: variable.last for variable in reached | changed | kept}
        step = Step(statement, number, inputs, statement.finished and not (started or uses_job))
        if isinstance(node, ast.ImportFrom) and node.module == "__future__":
            self.future.setdefault(ast.unparse(node), step)
        for name in does.binds:
            if "." in name:
                self._submodules.setdefault(name.partition(".")[0], set()).add(name)
            if name not in self.variables or self.variables[name] not in kept:
                self.variables[name] = Variable(name, _kind_of(node, name))
            elif self.variables[name].kind != _kind_of(node, name):
                self.variables[name].kind = "data"
        direct = {variable for name in does.now.reads for variable in self.lookup(name)}
        if step.repeatable:
            for variable in {self.variables[name] for name in names | does.binds}:
                if variable.kind != "constant" and variable.name != _SETTINGS:
                    variable.holds |= direct - {variable}
                    variable.later += [does.later] * bool(does.later.reads or does.later.calls)
        for variable in changed | {self.variables[name] for name in does.binds}:
            variable.last = step

    def _kind(self, name: str) -> str:
        return variable.kind if (variable := self.variables.get(name)) else ""

    def _with_parts(self, variables: Iterable[Variable]) -> set[Variable]:
        """Add the data that the variables hold: an optimizer's step changes the model."""
        found = set(pending := list(variables))
        while pending:
            holder = pending.pop()
            parts = {part for part in holder.holds - found if part.kind == "data" and part.name != ANY_NAME}
            parts = {part for part in parts if not isinstance(self._scope.get(part.name), type)}  # a named tuple, say
            found |= parts
            pending += parts
        return found

    def _changed_by(self, actions: Actions) -> Iterator[str]:
        # What a rank inherits through `os` and `sys` is recorded as it is at the launch.
        yield from (name for name in actions.stores if _module_of(self._scope.get(name)) not in ("os", "sys"))
        for call in actions.calls:
            head = call.callee[0]
            if self._only_reads(call) or self._starts_something(call):
                continue
            if _SETTER.fullmatch(call.callee[-1]) and self._kind(head) == "import":
                yield _SETTINGS
            elif self._changes_its_owner(call):
                yield head
            if call.discarded or not isinstance(self._resolve(call), type):  # a constructor only keeps them
                kinds = ("data", "definition") if call.discarded else ("data",)
                yield from (name for name in call.arguments if self._kind(name) in kinds)

    def _changes_its_owner(self, call: Call) -> bool:
        kind, value = self._kind(call.callee[0]), self._scope.get(call.callee[0])
        if kind == "import":
            return call.discarded and (type(value) in (list, dict, set) or is_users(_module_of(value)))
        return kind == "data" or (kind == "definition" and len(call.callee) > 1)

    def _resolve(self, call: Call) -> Any:
        """Return what a dotted name stands for now, as far as it goes through modules."""
        value = self._scope.get(call.callee[0])
        for part in call.callee[1:]:
            if isinstance(value, types.ModuleType):
                value = vars(value).get(part, value)
        return value

    def _only_reads(self, call: Call) -> bool:
        if len(call.callee) == 1 and call.callee[0] not in self.variables:
            return call.callee[0] in _READING_BUILTINS
        return self._kind(call.callee[0]) == "import" and _module_of(self._resolve(call)).startswith(_READING_MODULES)

    def _starts_something(self, call: Call) -> bool:
        if call.callee[0] in ("get_ipython", "input") and call.callee[0] not in self.variables:
            return True
        value = self._resolve(call)
        module = _module_of(value)
        if module == "distdebug":  # its names are looked up on first use
            return call.callee[-1] not in ("span", "check_placement")
        return module.startswith(_STARTING_MODULES) or _is_ours(value)


def _kind_of(node: ast.stmt, name: str) -> Literal["data", "constant", "definition", "import"]:
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
        return "definition"
    aliases = (each for each in syntax.within(node) if isinstance(each, ast.alias))
    if any(name in (alias.asname, alias.name, alias.name.partition(".")[0]) for alias in aliases):
        return "import"
    is_constant = isinstance(node, (ast.Assign, ast.AnnAssign)) and isinstance(node.value, ast.Constant)
    return "constant" if is_constant else "data"


def _module_of(value: Any) -> str:
    if isinstance(value, types.ModuleType):
        return value.__name__
    owner = value if isinstance(value, (type, types.FunctionType, types.BuiltinFunctionType)) else type(value)
    return str(owner.__module__)


def _is_ours(value: Any) -> bool:
    """Whether a value is a job, or a report or view of one."""
    return type(value).__module__.startswith(("distdebug.job", "distdebug.views", "distdebug.export"))
