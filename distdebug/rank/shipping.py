"""Moves functions, classes and values between the notebook, the ranks and their spawned workers.

Each process has one `__main__`. Whatever the sender defined in its own lands in the receiver's, so a function
from the notebook sees the variables that cells made on the rank. A tensor is copied unless it is already in
shared memory, whereas multiprocessing's own pickler would move every tensor there.
"""

import ctypes
import functools
import inspect
import io
import linecache
import marshal
import pickle
import signal
import sys
import threading
import types
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle

from distdebug.rank.protocol import Parcel, Shipment
from distdebug.rank.sharing import Descriptor, Handles
from distdebug.text.words import printable, shorten

_LONGEST_REPR = 10_000
_REPR_SECONDS = 3
_NAMESPACE = object()
_sent: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
"""In the notebook: its definitions, by the token that they were sent under."""
_tokens: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
"""On a rank: the token of each definition that it received."""
_delivered: dict[str, Any] = {}
"""On a rank: the globals that came with functions, which the next shipment may update."""


def namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def is_definition(value: Any) -> bool:
    return isinstance(value, (type, types.FunctionType)) and value.__module__ == "__main__"


class _Packer(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.globals_ref[id(namespace())] = _NAMESPACE
        self.definitions: dict[int, Any] = {}
        self.files: set[str] = set()
        self.handles = Handles()

    def persistent_id(self, value: Any) -> str | tuple[int] | None:
        if type(value) is Descriptor:
            return (value.index,)
        return "namespace" if value is _NAMESPACE else None

    def reducer_override(self, value: Any) -> Any:
        if is_definition(value):
            self.definitions[id(value)] = _sent[id(value)] = value
        # cloudpickle takes along submodules that share a name with a variable, and cannot pickle torch's `config`.
        if isinstance(value, types.ModuleType) and type(value) is not types.ModuleType:
            return import_module, (value.__name__,)
        if isinstance(value, types.CodeType):  # cloudpickle 3.1.3 drops the file name, which finds the source
            code = _renamed(value) if value.co_filename == "<string>" and sys.argv[:1] == ["-c"] else value
            self.files.add(code.co_filename)
            return marshal.loads, (marshal.dumps(code),)
        if (shared := self.handles.reduce(value)) is not NotImplemented:
            return shared
        return super().reducer_override(value)


def _renamed(code: types.CodeType) -> types.CodeType:
    """Code from `python -c` is the user's, but shares its file name with generated code, which is not."""
    constants = tuple(_renamed(item) if isinstance(item, types.CodeType) else item for item in code.co_consts)
    return code.replace(co_filename="<command>", co_consts=constants)


class _Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes, handles: Handles) -> None:
        super().__init__(io.BytesIO(data))
        self._handles = handles

    def persistent_load(self, token: Any) -> Any:
        if isinstance(token, tuple):
            return self._handles.received(Descriptor(*token))
        return namespace() if token == "namespace" else _sent[token]


def pack(value: Any) -> Shipment:
    file = io.BytesIO()
    packer = _Packer(file)
    with packer.handles.collecting():
        packer.dump(value)
    packer.dump(dict(packer.definitions))
    # Not the function inside a decorator, or a class that a later one has replaced, which have the same name.
    packer.dump([token for token, each in packer.definitions.items() if namespace().get(each.__qualname__) is each])
    labels = {name: label for name in packer.files if (label := _cell_label(name))}
    cells = {name: (label, "".join(linecache.getlines(name))) for name, label in labels.items()}
    return Shipment(file.getvalue(), cells, packer.handles, (*packer.definitions,))


def _cell_label(filename: str) -> str | None:
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    named = shell.compile.format_code_name(filename) if shell else None
    if named:
        return named[1]
    return filename if filename.startswith(("<command>", "<stdin", "<python-input")) else None


def register_source(filename: str, text: str) -> None:
    """For tracebacks and `inspect.getsource`. With no modification time, the entry is never dropped."""
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)


def unpack(shipment: Shipment) -> Any:
    for filename, (_, text) in shipment.cells.items():
        register_source(filename, text)
    names = namespace()
    # The rank's own variables win over the notebook's of the same name.
    own = {k: v for k, v in list(names.items()) if k not in _delivered or _delivered[k] is not v}
    unpacker = _Unpacker(shipment.data, shipment.handles)
    try:
        value = unpacker.load()
        definitions = unpacker.load()
        _tokens.update({definition: token for token, definition in definitions.items()})
        names.update({definitions[token].__qualname__: definitions[token] for token in unpacker.load()})
    finally:
        names.update(own)
        _delivered.update({k: v for k, v in list(names.items()) if k not in own})
    return value


def definitions_in(shipment: Shipment) -> dict[int, Any]:
    """In the notebook: return the functions and classes that went into a shipment, by their tokens."""
    return {token: _sent[token] for token in shipment.tokens if token in _sent}


def holders() -> Iterator[tuple[str, int]]:
    """On a rank: yield each variable with the token of each definition that it stands for or was made from."""
    for name, value in list(namespace().items()):
        with suppress(Exception):  # the user's objects may do anything
            tokens = {_tokens.get(each) for each in _origins(value) if is_definition(each)}
            yield from ((name, token) for token in tokens if token is not None)


def _origins(value: Any) -> Iterator[Any]:
    kind = type(value)
    if kind is types.FunctionType:
        yield from (value, inspect.unwrap(value))
    elif kind is functools.partial:
        yield from _origins(value.func)
    elif kind is types.MethodType:
        yield from _origins(value.__self__)
    elif issubclass(kind, type):
        yield from value.__mro__
    elif issubclass(kind, sys.modules["torch"].nn.Module):  # DDP and other wrappers hold the user's model
        yield from {base for module in value.modules() for base in type(module).__mro__}
    else:
        yield from kind.__mro__


def define(values: dict[str, Any]) -> None:
    namespace().update(values)
    _delivered.update(values)


def ship_definitions_to_workers() -> None:
    """A spawned worker cannot import what a cell defined, so send it the definition itself."""

    def reducer_override(_pickler: Any, value: Any) -> Any:
        if not (is_definition(value) and (popen := get_spawning_popen())):
            return NotImplemented
        shipment = pack(value)
        vars(popen).setdefault("handles", []).append(shipment.handles)  # open until the worker has been started
        return unpack, (shipment,)

    ForkingPickler.reducer_override = reducer_override  # type: ignore[method-assign]


class _Returner(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A GPU tensor goes back on the CPU: the notebook may have no GPU, and should take no memory on one."""
        torch = sys.modules["torch"]
        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_cuda:
            return value.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)

    def persistent_id(self, value: Any) -> int | None:
        """The notebook's own classes go back by name, so that a copy does not overwrite their methods."""
        return _tokens.get(value) if is_definition(value) else None


class _OutOfPatience(BaseException):
    pass


@contextmanager
def _patience() -> Iterator[None]:
    """A time limit for the main thread, unless the program is using the alarm itself."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGALRM) != signal.SIG_DFL:
        yield
        return

    def give_up(*_: object) -> None:
        raise _OutOfPatience

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(_REPR_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)


def safe_repr(value: Any, most: int = _LONGEST_REPR) -> str:
    try:
        with _patience():
            return printable(shorten(repr(value), most))
    except _OutOfPatience:
        return f"<{type(value).__name__} whose repr did not return>"
    except Exception as error:
        return f"<{type(value).__name__} whose repr raised {type(error).__name__}>"


def wrap(value: Any) -> Parcel:
    file = io.BytesIO()
    try:
        _Returner(file).dump(value)
    except Exception:
        return Parcel(safe_repr(value))
    return Parcel(_repr_without_kernels(value), file.getvalue(), checksum_of(value))


def _repr_without_kernels(value: Any) -> str:
    """Printing a GPU tensor launches kernels, and loading a kernel can wait for an op that is stuck."""
    torch = sys.modules["torch"]
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or not value.is_cuda:
        return safe_repr(value)
    text, comma, dtype = safe_repr(value.detach().cpu()).removesuffix(")").partition(", dtype=")
    grad = f", grad_fn=<{value.grad_fn.name()}>" if value.grad_fn else ", requires_grad=True" * value.requires_grad
    return f"{text}, device='{value.device}'{comma}{dtype}{grad})"


def checksum_of(value: Any) -> int:
    torch = sys.modules["torch"]
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided or value.is_meta:
        return 0
    try:
        flat = value.detach().cpu().contiguous().flatten()
        return zlib.crc32(ctypes.string_at(flat.data_ptr(), flat.nbytes))
    except (RuntimeError, OverflowError, SystemError):
        return 0


def unwrap(parcel: Parcel) -> Any:
    """A copy of the value, or its repr if it cannot be copied."""
    try:
        return parcel.text if parcel.data is None else _Unpacker(parcel.data, Handles()).load()
    except Exception:
        return parcel.text
