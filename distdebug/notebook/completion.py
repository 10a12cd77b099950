"""Tab in a `%%ranks` cell completes the names that the ranks have."""

import re
from contextlib import suppress
from typing import Any

from IPython.core.completer import SimpleCompletion, context_matcher

from distdebug.errors import UsageError
from distdebug.launcher import inspecting
from distdebug.launcher.session import current_session

_DOTTED_NAME = re.compile(r"(?<![\w.%])(?:((?:[^\W\d]\w*\.)*[^\W\d]\w*)\.)?(\w*)$")
_MAIN = "__import__('__main__')"
_SECONDS = 0.5


@context_matcher()
def rank_names(context: Any) -> dict[str, Any]:
    typed = _DOTTED_NAME.search(context.text_until_cursor)
    if not (typed and context.cursor_line and context.full_text.lstrip().startswith("%%ranks")):
        return {"completions": []}
    owner, start = typed.groups()
    names = [it for it in _attributes(owner) if it.startswith(start) and (start or not it.startswith("_"))]
    # The kernel's own names would mislead, but it does know keywords, modules and files.
    return {"completions": list(map(SimpleCompletion, names)), "matched_fragment": start, "suppress": bool(names)}


def _attributes(owner: str | None) -> list[str]:
    with suppress(UsageError):  # no job is open
        session = current_session()
        values = inspecting.values(session, f"dir({owner or _MAIN})", tuple(range(session.nproc)), _SECONDS)
        return sorted({name for names in values.values() if isinstance(names, list) for name in names})
    return []
