"""`distdebug.span`: the user's own ranges on the timeline."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

recorder: Callable[[str], AbstractContextManager[object]] = nullcontext
"""In a rank, the progress probe puts its own here."""


@contextmanager
def span(name: str) -> Iterator[None]:
    """Mark a range on this rank's timeline, as a `with` block or a decorator. Outside a rank it does nothing."""
    with recorder(str(name)):
        yield
