"""`distdebug.span`: the user's own ranges on the timeline."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, _GeneratorContextManager, contextmanager, nullcontext

from distdebug.errors import UsageError

recorder: Callable[[str], AbstractContextManager[object]] = nullcontext
"""In a rank, the steps probe puts its own here."""


def span(name: str) -> "_GeneratorContextManager[None]":
    """Mark a range on this rank's timeline, as a `with` block or a decorator. Outside a rank it does nothing."""
    if callable(name):
        raise UsageError('span needs a name: write @distdebug.span("name").')
    return _span(str(name))


@contextmanager
def _span(name: str) -> Iterator[None]:
    with recorder(name):
        yield
