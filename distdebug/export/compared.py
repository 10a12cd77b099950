"""The report on a comparison of runs, as `verify` and `diff` return it: findings, a picture, and a repro notebook."""

import base64
import io
import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from distdebug.errors import UsageError
from distdebug.export import listings, notebook, replacing
from distdebug.export.contents import Contents
from distdebug.export.notebook import Cell, markdown_cell
from distdebug.export.writing import Exported, scrubbed_copy
from distdebug.loading import archives
from distdebug.options import AnyPath
from distdebug.recording.folder import Folder
from distdebug.text.words import paragraphs
from distdebug.views.display import labelled
from distdebug.views.markdown import block, inline, prose
from distdebug.views.report import Report
from distdebug.views.scrubbing import Scrubber
from distdebug.views.session import Session


class Copy(NamedTuple):
    """The scrubbed copy of a recording, from which a notebook's cells are made."""

    contents: Contents
    zipped: bytes
    """What `notebook.recording_cell` embeds."""


@dataclass(frozen=True, repr=False, kw_only=True)
class ComparisonReport(Report):
    """A report that shows a picture below its findings and notes. `_preface`, if given, is its first paragraph."""

    _heading: str = field(compare=False)
    """The title of the repro notebook."""
    _sessions: Sequence[Session] = field(compare=False)
    """The recordings that the repro notebook is made from: at least one."""
    _draw: Callable[[], Any] | None = field(compare=False)
    """Returns a matplotlib Figure. None if there is nothing to show."""
    _cells: Callable[[list[Copy]], Iterable[Cell]] = field(compare=False)
    """Given a copy of each of the `_sessions`, returns the cells that follow the report, the picture and the code."""

    def __post_init__(self) -> None:
        labelled(self, simulated=bool(self.simulated_gpus))

    def export(self, path: AnyPath) -> Exported:
        """Write a repro notebook, without secrets or home paths."""
        if not isinstance(path, (str, os.PathLike)) or Path(path).suffix.lower() != ".ipynb":
            raise UsageError(f"A comparison is exported as a notebook, whose name ends in .ipynb, unlike {path}.")
        target = Path(path).expanduser()
        try:
            replacing.check(target, self._sessions[0].folder)
            # Beside the target, so that the finished file can take its place in one step.
            with tempfile.TemporaryDirectory(dir=target.absolute().parent, prefix=".distdebug-") as temporary:
                copies = [_copy(it, Folder(Path(temporary, str(n)))) for n, it in enumerate(self._sessions)]
                data, removed = self._notebook(copies)
                (finished := Path(temporary, "export")).write_bytes(data)
                os.replace(finished, target)
        except OSError as error:
            raise UsageError(f"Cannot write {target}: {error.strerror or error}.") from None
        return Exported(target, removed, [], copies[0].contents.recording.run.run, None, len(data), [])

    def _scrubber(self) -> Scrubber:
        return Scrubber.knowing(*(session.context() for session in self._sessions))

    def _notebook(self, copies: list[Copy]) -> tuple[bytes, list[str]]:
        """Return the repro notebook, and what scrubbing took out of it."""
        scrubber = self._scrubber()
        opening = markdown_cell(f"# {self._heading}", prose(scrubber.whole(str(self))))
        if self._png:
            opening["source"].append("\n\n![The comparison, step by step](attachment:comparison.png)")
            opening["attachments"] = {"comparison.png": {"image/png": self._png}}
        for copy in copies:
            scrubber.removed.update(copy.contents.removals)
        removed = scrubber.summary()
        cells = [opening, *[markdown_cell("## Removed", prose("\n".join(removed)))] * bool(removed)]
        if code := self._cited_code(copies, scrubber):
            cells.append(markdown_cell("## The code", *code))
        machines = dict.fromkeys(block(copy.contents.environment()) for copy in copies)
        cells += [markdown_cell("## Versions and hardware", *machines), *self._cells(copies)]
        return notebook.encode(cells, [], None), removed

    def _cited_code(self, copies: list[Copy], scrubber: Scrubber) -> list[str]:
        """List the lines near those that the findings cite. Of two files with one name, the later recording's count."""
        cited = [(scrubber.text(at.file), at.line) for finding in self.findings for at in finding.locations]
        sources = {name: text for copy in copies for name, text in copy.contents.recording.sources.items()}
        code = {name: dict(enumerate(text.rstrip().split("\n"), 1)) for name, text in sources.items()}
        return [f"{inline(name)}\n\n{block(text)}" for name, text in listings.near(code, cited).items()]

    @cached_property
    def _png(self) -> str:
        if self._draw is None:
            return ""
        file = io.BytesIO()
        self._draw().savefig(file, format="png", dpi=90, facecolor="white", transparent=False)
        return base64.b64encode(file.getvalue()).decode()

    def _text(self) -> str:
        return paragraphs(self._preface, *map(str, self.findings), "\n".join(self.notes))

    def _repr_png_(self) -> str | None:
        """For viewers that show no HTML."""
        return self._png or None

    def _repr_html_(self) -> str:
        picture = f'<img alt="The comparison, step by step" src="data:image/png;base64,{self._png}">'
        return super()._repr_html_() + picture * bool(self._png)


def _copy(session: Session, folder: Folder) -> Copy:
    contents, _ = scrubbed_copy(session, None, folder, whole_logs=False)
    return Copy(contents, archives.pack(folder.path))
