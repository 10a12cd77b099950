"""Facts about the job's objects, which do not keep those alive."""

import weakref
from collections.abc import Iterator, MutableMapping
from functools import partial
from typing import Any, TypeVar

Value = TypeVar("Value")


class WeakIdMap(MutableMapping[Any, Value]):
    """Like torch's WeakIdKeyDictionary, but a lookup is one Python call and not four. Its keys cannot be tensors."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], Value]] = {}

    def get(self, key: Any, default: Any = None) -> Any:
        entry = self._entries.get(id(key))
        return default if entry is None else entry[1]

    def __contains__(self, key: Any) -> bool:
        return id(key) in self._entries

    def __getitem__(self, key: Any) -> Value:
        return self._entries[id(key)][1]

    def __setitem__(self, key: Any, value: Value) -> None:
        entry = self._entries.get(id(key))
        self._entries[id(key)] = entry[0] if entry else weakref.ref(key, partial(self._entries.pop, id(key))), value

    def __delitem__(self, key: Any) -> None:
        del self._entries[id(key)]

    def __iter__(self) -> Iterator[Any]:
        return (key for ref, _ in list(self._entries.values()) if (key := ref()) is not None)

    def clear(self) -> None:
        self._entries.clear()

    def __len__(self) -> int:
        return len(self._entries)
