"""Writes an export, in the format that its suffix names."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from distdebug.errors import UsageError
from distdebug.export import checking, copying, gaps, notebook, page, replacing, runs, trace
from distdebug.export.contents import Contents
from distdebug.loading import archives
from distdebug.recording import damage
from distdebug.recording.folder import Folder
from distdebug.text.words import paragraphs, size
from distdebug.views.display import View
from distdebug.views.scrubbing import Scrubber
from distdebug.views.session import Session

_SUFFIXES = (".ipynb", ".html", ".zip", ".json")
_LOG_BYTES = 4 * 2**20
"""How much of the logs of all ranks together is kept, in anything but a zip."""


@dataclass(frozen=True, repr=False)
class Exported(View):
    path: Path
    removed: list[str]
    missing: list[str]
    run: int
    reproduced: bool | None
    """Whether the repro notebook gave the same finding when it was run. None if it was not run."""
    _bytes: int
    _remarks: list[str]

    def __fspath__(self) -> str:
        return str(self.path)

    def _text(self) -> str:
        lists = {"Removed": self.removed, "Not included": self.missing}
        told = ("\n  ".join([f"{heading}:", *lines]) for heading, lines in lists.items() if lines)
        return paragraphs(
            f"Wrote {self.path} ({size(self._bytes)}). Read it before you share it.", *self._remarks, *told
        )


def write(path: Path, session: Session, run: int | str | None, check: bool | None, runner: checking.Runner) -> Exported:
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        raise UsageError(f"An export's name ends in {', '.join(_SUFFIXES[:-1])} or {_SUFFIXES[-1]}, unlike {path}.")
    if check not in (None, True, False):
        raise UsageError(f"check must be True, False or None, not {check!r}.")
    if check and suffix != ".ipynb":
        raise UsageError(f"Only a repro notebook can be checked, and {path} does not end in .ipynb.")
    try:
        replacing.check(path, session.folder)
        # Beside the target, so that the finished file can take its place in one step.
        with tempfile.TemporaryDirectory(dir=path.absolute().parent, prefix=".distdebug-") as temporary:
            copy, finished = Folder(Path(temporary, "recording")), Path(temporary, "export")
            contents, remarks = scrubbed_copy(session, run, copy, whole_logs=suffix == ".zip")
            missing, reproduced = [], None
            if suffix == ".ipynb":
                packed, missing = archives.pack(copy.path), gaps.missing(contents)
                cells, is_open = notebook.code_to_check(contents, packed), not session.recording.closed
                outcome = checking.check(contents, cells, runner, check, live=session.live, is_open=is_open)
                data, reproduced = notebook.render(contents, packed, missing, outcome), outcome.reproduced
                missing += [gaps.UNKNOWN] * (reproduced is False and not missing)
                remarks.append(str(outcome))
                replacing.check(path, session.folder)  # it may have been saved during the check
            elif suffix == ".zip":
                data = archives.pack(copy.path, replacing.of_notes(copy))
            else:
                data = replacing.seal((page if suffix == ".html" else trace).render(contents))
            finished.write_bytes(data)
            os.replace(finished, path)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror or error}.") from None
    return Exported(path, contents.removed, missing, contents.recording.run.run, reproduced, len(data), remarks)


def scrubbed_copy(
    session: Session, wanted: int | str | None, copy: Folder, *, whole_logs: bool
) -> tuple[Contents, list[str]]:
    """Make the scrubbed copy. Returns it, and what to tell the user of the run that it shows."""
    copy.path.mkdir()
    with session.read() as recording:
        manifest, remarks, earlier_seconds = recording.manifest, [], 0.0
        has_one = recording.run.run < 2 and not (recording.interrupted or manifest.shown_run)
        every = [] if manifest.observed or (has_one and wanted is None) else runs.all_in(session.folder)
        if every or wanted is not None:
            chosen = runs.choose(every, (manifest.shown_run or None) if wanted is None else wanted)
            later = sum(run.number > chosen.number for run in every)
            if wanted is None and (later or sum(run.went_wrong for run in every) > 1):
                remarks = [f"It shows run {chosen.number}. To export another, pass its number:\n{runs.listed(every)}"]
            manifest = replace(manifest, shown_run=chosen.number, later_runs=later)
            earlier_seconds = chosen.earlier_seconds
        scrubber = Scrubber.knowing(session.context())
        log_bytes = None if whole_logs else max(_LOG_BYTES // len(recording.ranks), 2**14)
        cut = copying.copy(session.folder, damage.for_export(manifest, recording), copy, scrubber, log_bytes)
    return Contents(copy, scrubber, cut, earlier_seconds), remarks
