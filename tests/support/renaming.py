"""Renames everything that a script itself names, and keeps each statement on its line."""

import ast
import builtins
import random
import re

LOADED_WORDS = (
    *("zero_shot", "dummy", "remaining", "main", "master", "rank", "module", "device", "seed", "sched", "lr"),
    *("exit_", "dist", "my_object", "_hidden", "localSGD", "hann_window", "forward_", "zeros", "exit", "scheduler"),
    *("device_ids", "clip_grad", "load_state_dict", "torch", "loader", "sampler", "self", "optimizer", "barrier"),
)
"""Words that a careless rule might look for in the source."""
TORCH_ATTRIBUTES = {"forward", "data", "grad", "weight", "bias", "requires_grad", "training"}
"""A script may set or define these, but torch reads them by name."""
TORCH_PARAMETERS = {"bucket"}
"""DDP looks this one up in the signature of a comm hook."""


def meaningless(count, chance):
    return [f"q{number}" for number in chance.sample(range(10 * count), count)]


def loaded(count, chance):
    words = chance.sample(LOADED_WORDS, len(LOADED_WORDS))
    return [words[n % len(words)] + "x" * (n // len(words)) for n in range(count)]


def underscored(count, chance):
    return [f"_{word.lstrip('_')}" for word in loaded(count, chance)]


def all_words_at_once(count, chance):
    """A rule that searches a line for any one of the words finds it in every name."""
    return [f"n{n}_{'_'.join(chance.sample(LOADED_WORDS, len(LOADED_WORDS)))}" for n in range(count)]


SCHEMES = {scheme.__name__: scheme for scheme in (meaningless, loaded, underscored, all_words_at_once)}


def rename(source, scheme, seed):
    """Rename the variables, parameters, functions, classes, import aliases, attributes and methods of a script.

    Names go by spelling, not by scope, so a script must not give one of its own attributes a name that it also uses
    for a library's.
    """
    nodes = list(ast.walk(ast.parse(source)))
    methods = {it for node in nodes if isinstance(node, ast.ClassDef) for it in node.body if _is_function(it)}
    functions = {node.name for node in nodes if _is_function(node) and node not in methods}
    own_variables = {name for node in nodes if node not in methods for name in _bound_by(node)}
    own_variables -= {*dir(builtins), *TORCH_PARAMETERS}
    stored = {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    own_attributes = {name for name in stored | {it.name for it in methods} if not name.startswith("__")}
    own_attributes -= TORCH_ATTRIBUTES

    chance = random.Random(seed)
    variables = _new_names(own_variables, {it.id for it in nodes if isinstance(it, ast.Name)}, scheme, chance)
    attributes = _new_names(own_attributes, {it.attr for it in nodes if isinstance(it, ast.Attribute)}, scheme, chance)

    lines = source.encode().split(b"\n")
    edits = []  # (line number, column, old text, new text)

    def replace_after(node, keyword, old, new):
        match = re.compile(rf"\b{keyword}\s+({old})\b".encode()).search(lines[node.lineno - 1], node.col_offset)
        edits.append((node.lineno, match.start(1), old, new))

    for node in nodes:
        match node:
            case ast.Name(id=name) | ast.arg(arg=name) if name in variables:
                edits.append((node.lineno, node.col_offset, name, variables[name]))
            case ast.Attribute(attr=name) if name in attributes:
                edits.append((node.end_lineno, node.end_col_offset - len(name), name, attributes[name]))
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                new = (attributes if node in methods else variables).get(name, name)
                replace_after(node, "(?:def|class)", name, new)
            case ast.ExceptHandler(name=name) if name in variables:
                replace_after(node, "as", name, variables[name])
            case ast.alias(asname=name) if name in variables:
                replace_after(node, "as", name, variables[name])
            case ast.alias(name=name, asname=None) if name in variables:
                edits.append((node.lineno, node.end_col_offset, "", f" as {variables[name]}"))
            case ast.Call(func=ast.Name(id=name)) if name in functions:
                given = (it for it in node.keywords if it.arg in variables)
                edits += [(it.lineno, it.col_offset, it.arg, variables[it.arg]) for it in given]
            case ast.Global() | ast.Nonlocal():
                raise NotImplementedError("global and nonlocal statements are not renamed")
    for number, column, old, new in sorted(edits, reverse=True):
        line = lines[number - 1]
        assert line[column : column + len(old)] == old.encode(), (line, old)
        lines[number - 1] = line[:column] + new.encode() + line[column + len(old) :]
    return b"\n".join(lines).decode()


def _is_function(node):
    return isinstance(node, ast.FunctionDef)


def _bound_by(node):
    match node:
        case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name) | ast.ExceptHandler(name=str(name)):
            yield name
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            yield name
        case ast.alias(name=name, asname=alias) if name != "*":
            assert alias or "." not in name, f"give `import {name}` an alias"
            yield alias or name


def _new_names(own, used, scheme, chance):
    """Map each of the script's own names to a new one, which is not among the other names that it uses."""
    names = [name for name in scheme(len(own) + 5, chance) if name not in used - own]
    return dict(zip(sorted(own), names, strict=False))
