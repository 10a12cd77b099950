"""The report on a run: its status, its findings, and notes on whatever else the user should know."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from distdebug.diagnose import Status, describe, rendezvous, waits
from distdebug.diagnose.describe import STATES
from distdebug.diagnose.errors import lost_peer
from distdebug.diagnose.findings import Finding
from distdebug.recording.events import Noted, user_frames
from distdebug.recording.model import Recording
from distdebug.text.controls import all_visible
from distdebug.text.words import capital, columns, count, group_ranks, listing, paragraphs, shorten, size, who
from distdebug.views import damage, stepping, tracks
from distdebug.views.display import View
from distdebug.views.fsdp import Fsdp
from distdebug.views.markdown import prose
from distdebug.views.placement import Placement
from distdebug.views.scrubbing import Context, Scrubber

JSON_FORMAT = 1
_WORTH_MENTIONING = 1.0
_MOST_EARLIER = 2
_SLOW_START = 5.0
_DUMPS = "These dumps prove no hang. They do not show how the job ended."
_FOR_ABSENT = {"launcher": "Copy the whole folder again.", "attach": "Attach on the other nodes too."}


@dataclass(frozen=True, repr=False)
class Report(View):
    status: Status
    findings: list[Finding] = field(default_factory=list)
    """The findings, with the root cause first."""
    results: dict[int, Any] = field(default_factory=dict)
    """What each rank's function, or its cell's last expression, returned. From a loaded recording, its repr."""
    notes: list[str] = field(default_factory=list)
    """Remarks that are no fault of the job: who is waiting for whom, or what an interrupt could not repair."""
    simulated_gpus: int = 0
    _preface: str = field(default="", compare=False)
    """The text before the findings, such as where a paused job's ranks are and what has changed."""
    _context: Context = field(default_factory=Context, compare=False)
    """Where `markdown` learns the job's secrets."""
    _reprs: dict[int, str] = field(default_factory=dict, compare=False)
    """The results' reprs, made on the ranks, because one that fails or blocks here would take the report with it."""
    _output: str = field(default="", compare=False)
    """What the ranks printed during the step that returned this report."""
    _headline: str = field(default="", compare=False)
    """Takes the place of the status's own, if the recording stops short."""

    @property
    def _is_inconclusive(self) -> bool:
        return self._headline == damage.UNKNOWN_END

    def to_dict(self) -> dict[str, Any]:
        """Return the report as `--json` writes it."""
        fields = (asdict(finding).items() for finding in self.findings)
        findings = [{k: v for k, v in each if not k.startswith("_") and v is not None} for each in fields]
        basics = {"format": JSON_FORMAT, "status": self.status, "simulated_gpus": self.simulated_gpus}
        return all_visible({**basics, "findings": findings, "notes": self.notes})

    def markdown(self) -> str:
        """Return the report for a bug tracker, without secrets or home paths."""
        return f"**distdebug: {self.status}**\n\n{prose(self._scrubber().whole(str(self)))}\n"

    def _scrubber(self) -> Scrubber:
        return Scrubber.knowing(self._context)

    def _text(self) -> str:
        findings = list(map(str, self.findings))
        if self.status == "interrupted" and findings and self.findings[0].severity == "error":
            findings = [f"Before that: {self.findings[0].summary}"]
        headline = {"ok": "Finished.", "running": "Still running.", "interrupted": "Interrupted."}.get(self.status)
        headline = None if self._preface == _DUMPS else self._headline or headline
        shown = {rank: shorten(text, 200) for rank, text in self._reprs.items() if text not in ("None", "")}
        results = "\n".join(f"{capital(who(ranks))} returned {text}" for ranks, text in group_ranks(shown)[:8])
        opening = results if self.status == "ok" else self._preface
        return paragraphs(self._output, headline, opening, *findings, "\n".join(self.notes))


def title(recording: Recording) -> str:
    return f"{recording.manifest.target}: {setup(recording)}"


def setup(recording: Recording) -> str:
    """Describe the ranks, as in "2 ranks on gloo"."""
    if recording.awaits_ranks:
        return "no ranks"
    groups = [group for rank in recording.ranks for group in rank.groups.values() if group.default]
    backend = f" on {groups[-1].backend}" if groups else ""
    gpus = recording.manifest.simulated_gpus
    return count(len(recording.ranks), "rank") + backend + (f" with {count(gpus, 'simulated GPU')}" if gpus else "")


def notes(recording: Recording, status: Status, now: float) -> list[str]:
    found = [*stepping.goal_notes(recording, status), *dict.fromkeys(text for _, text in recording.notices)]
    found += damage.notes(recording, status)
    if recording.unknown:
        skipped = f"{count(recording.unknown.total(), 'record')} ({listing(sorted(recording.unknown), 3)})"
        found.append(f"A later release of distdebug wrote {skipped} that this one skips: upgrade to see everything.")
    if (gpus := recording.manifest.shared_gpus) and any(rank.run.ops for rank in recording.ranks):
        found.append(
            f"{len(recording.ranks)} ranks share {count(gpus, 'GPU')}: NCCL's order is real, but its speed is not."
        )
    exits = {r.number: r.exited for r in recording.ranks if r.exited and r.run.outcome}
    if recording.run.is_command:  # its ranks are meant to exit
        exits = {rank: it for rank, it in exits.items() if it.signal or (it.code and recording.ranks[rank].finished)}
    late = {rank: exited.signal or f"code {exited.code}" for rank, exited in exits.items()}
    found += [f"After its code had ended, {who(ranks)} exited with {how}." for ranks, how in group_ranks(late)]
    found += tracks.busy_only_waiting(recording) if status in ("running", "hung") else []
    unwritten = {rank for rank, loss in recording.damage.ranks.items() if loss == "unwritten"}
    if absent := recording.unrecorded - set(recording.unjoined) - unwritten:
        advice = _FOR_ABSENT.get(recording.manifest.source, "Add the other nodes' files.")
        found.append(f"There is no record of {who(absent)}, and a fault there would not show. {advice}")
    found += _without_launcher(recording, status) if recording.manifest.observed else []
    if recording.timed_out and waits.has_outlived_timeout(recording):
        seconds = recording.timed_out.seconds
        found.append(f"Earlier, a wait lasted longer than hang_timeout ({seconds:g} s), but then the ranks went on.")
    found += _what_was_dropped(recording) if recording.trimmed else []
    found += _of_running_command(recording, now) if status == "running" and recording.run.is_command else []
    found += map(_annotation, recording.annotations)
    if set(recording.damage.ranks.values()) - {"gap"}:  # who seems to wait for whom may be long out of date
        return found
    is_cut_off = recording.abandoned and not recording.interrupted and (status == "interrupted" or recording.damage)
    if is_cut_off or (recording.damage.has_gap and status == "hung"):
        return found + [f"Last seen: {it}" for it in _last_waits(recording)]
    if status == "interrupted" and recording.stopped_at:
        return found + [f"Last seen before the stop: {it}" for it in live_waits(recording, recording.stopped_at)]
    return found + (live_waits(recording, now) if status == "running" else [])


def _what_was_dropped(recording: Recording) -> Iterator[str]:
    ops = sum(rank.run.dropped_ops.total() for rank in recording.ranks)
    steps = sum(step.times for rank in recording.ranks for step in rank.run.folded_steps)
    if recording.is_only_end:
        seconds = max(rank.last_heard for rank in recording.ranks) - recording.trimmed
        yield (
            f"This recording is too large to read whole, so the report is from its last {seconds:,.0f} s. "
            "Counts of steps cover only those, and an earlier fault may not show."
        )
    elif recording.dropped or ops or steps:  # a live job does not repeat this under each cell after a long one
        of_run = f" In this run, {count(ops, 'op')} and {steps} phases of training are counted but not shown."
        yield (
            f"This recording is long, so {recording.trimmed - recording.kept_until:,.0f} s of its middle are reduced "
            f"to counts, checks and a coarse timeline.{of_run * bool(ops or steps)} "
            'With recording_limit="unlimited", the files keep everything.'
        )


def _last_waits(recording: Recording) -> Iterator[str]:
    for stall in waits.stalls(recording)[:8]:
        op = recording.ranks[stall.waiting[0]].waits_for[0]
        if set(stall.awaited).isdisjoint(stall.waiting):
            yield f"{who(stall.waiting)} waited for {who(stall.awaited)}, in {op.call.op}{describe.at(op.stack)}."


def earlier_faults(recording: Recording) -> list[str]:
    """Keep a finding in sight while the user looks at the ranks with more cells."""
    faults = [*recording.faults[:1], *recording.faults[1:][-_MOST_EARLIER:]]
    return [
        f"Earlier, in {it.name}: {it.summary.removesuffix('.')}. The job's `report(run={it.run})` has more."
        for it in faults
    ]


def _of_running_command(recording: Recording, now: float) -> Iterator[str]:
    ranks = recording.ranks
    last_end = max((end.t for rank in ranks if (end := rank.run.outcome or rank.exited)), default=now)
    if len(recording.unjoined) == len(ranks) and now - recording.run.t >= _SLOW_START:
        yield f"The command has run for {now - recording.run.t:.0f} s, and no rank has joined yet."
    elif all(rank.finished for rank in ranks) and now - last_end >= _SLOW_START:
        yield "The ranks have finished, and the command is still running."
    for numbers, call in group_ranks(rendezvous.waiting(recording), rendezvous.where)[:4]:
        if now - call.t >= _SLOW_START:
            absent = rendezvous.absent(call, recording)
            waited = f"waited {now - call.t:.0f} s in init_process_group" + f" for {who(absent)}" * bool(absent)
            yield (
                f"{capital(who(numbers, 'has', 'have'))} {waited}, "
                f"at {rendezvous.where(call)} with world size {call.world_size}."
            )


def _without_launcher(recording: Recording, status: Status) -> Iterator[str]:
    ends = {r.number: (by.signal, describe.at(by.stack), by.handled) for r in recording.ranks if (by := r.stopped)}
    for ranks, (name, at, handled) in group_ranks(ends)[:4]:
        why = ": gloo aborts when sizes differ, and NCCL after a timeout" if name == "SIGABRT" else ""
        why = ", which the program handled before it exited" if handled else why
        yield f"{capital(who(ranks, 'was', 'were'))} ended by {name}{at}{why}."
    unexplained = status not in ("failed", "hung") or bool(recording.unrecorded)
    errors = {rank.number: rank.error for rank in recording.ranks if rank.error}
    for ranks, error in group_ranks(errors, lambda it: describe.innermost(it.stack))[:3] if unexplained else ():
        if lost_peer(error):
            yield f"{capital(who(ranks))} lost a peer{describe.at(error.stack)}: {describe.headline(error)}"
    gone = [rank.number for rank in recording.ranks if rank.vanished and rank.number not in recording.damage.ranks]
    if gone and (len(gone) == len(recording.recorded) or status != "failed"):
        yield f"The record of {who(gone)} just stops, as after SIGKILL, or in a copy of a job that still runs."
    places = {user_frames(it.stack) or it.stack for rank in recording.ranks if (it := rank.run.sample)}
    if recording.manifest.source == "attach" and len(places) == 1 and len(recording.recorded) > 1:
        yield (
            "These ranks are all on one line, so none stands out. If they stay there, they may disagree on a "
            "collective's size or group, or be at different steps: `distdebug record` shows which."
        )
    yield from _gpu_lines(recording) if recording.manifest.source == "attach" else ()
    clocks = group_ranks({rank.number: rank.clock for rank in recording.ranks if abs(rank.clock) >= 1})
    for ranks, offset in clocks[:3]:
        yield f"Corrected: the clock of {who(ranks)} was {abs(offset):.1f} s {'ahead' if offset > 0 else 'behind'}."
    waiting = {rank.number: ops[0] for rank in recording.ranks if (ops := waits.stopped_in(rank))}
    for ranks, op in group_ranks(waiting, lambda op: (op.call_key, op.seq))[:3] if recording.unrecorded else ():
        yield f"{capital(who(ranks))} waited in {describe.op_text(op)}{describe.at(op.stack)}."


def _gpu_lines(recording: Recording) -> Iterator[str]:
    gpus = [gpu for sample in recording.samples[-1:] for gpu in sample.gpus]
    for gpu in gpus:
        busy = "utilisation unknown" if gpu.utilization is None else f"{gpu.utilization}% busy"
        used = "memory unknown" if gpu.memory_used is None else f"{size(gpu.memory_used)} used"
        yield f"GPU {gpu.index}: {busy}, {used}{f', by {who(gpu.processes)}' if gpu.processes else ''}."
    if any((gpu.utilization or 0) >= 90 for gpu in gpus):
        yield "A GPU also reads as busy while its rank only waits in a collective."


def _annotation(note: Noted) -> str:
    subjects = (
        "" if note.rank is None else f" on rank {note.rank}",
        "" if note.moment is None else f" at {note.moment:g} s",
        note.finding and f' about "{shorten(note.finding, 80)}"',
    )
    return f"Note{''.join(subjects)}: {note.text}"


def preface(recording: Recording, status: Status) -> str:
    """Return the paragraph that comes before the findings, if the state of the job needs one."""
    if recording.manifest.source == "dump" and status == "interrupted":
        return _DUMPS
    gone = [rank.number for rank in recording.ranks if rank.exited]
    if gone and recording.interrupted and not recording.closed:
        return f"Nothing more can run without {who(gone)}: job.restart() gives fresh ranks. Earlier:"
    if status == "interrupted" and recording.interrupted:
        return _interruption(recording)
    return _pauses(recording) if status == "paused" else ""


def _interruption(recording: Recording) -> str:
    """Say where an interrupt found the ranks, and what has become of them."""
    stacks = {rank.number: stack for rank in recording.ranks if (stack := rank.run.interrupted_at)}
    frames = {rank: describe.innermost(stack) or stack[-1] for rank, stack in stacks.items()}
    rows = [[f"{who(ranks, 'was', 'were')} at", frame.place, frame.code] for ranks, frame in group_ranks(frames)[:8]]
    freed = "" if recording.closed else "The ranks were freed, and are ready for the next cell."
    return paragraphs(columns(rows), freed)


def _pauses(recording: Recording) -> str:
    pauses = {
        rank.number: (pause, describe.innermost(rank.sites[pause.site]))
        for rank in recording.ranks
        if (pause := rank.run.paused)
    }
    lines = []
    for ranks, (pause, frame) in group_ranks(pauses, lambda pair: (pair[0].text, pair[0].thread, pair[1])):
        thread = pause.thread and f", in the thread {pause.thread}"
        lines.append(f"Paused on {who(ranks)}{thread}{f': {pause.text}' if pause.text else ''}.")
        lines += [f"  {frame.place}  {frame.code}"] if frame else []
    return "\n".join([*lines, *blocked_by_pauses(recording)])


def pause_details(recording: Recording) -> str:
    """Return the placement map or the FSDP states, if the ranks are paused to look at them."""
    kinds = {rank.run.paused.kind for rank in recording.ranks if rank.run.paused}
    sharded = kinds - {"placement", "breakpoint"} and any(rank.fsdp.units for rank in recording.ranks)
    return paragraphs(
        str(Placement.of(recording)) if "placement" in kinds else "",
        str(Fsdp(recording)) if sharded else "",
        stepping.how_to_go_on(recording),
    )


def blocked_by_pauses(recording: Recording) -> list[str]:
    lines = []
    for stall in waits.stalls(recording):
        op = recording.ranks[stall.waiting[0]].waits_for[0]
        waiting = f"{capital(who(stall.waiting, 'waits', 'wait'))} in {op.call.op}{describe.at(op.stack)}"
        lines.append(f"{waiting}, and cannot go on until you step {who(stall.awaited)}.")
    return lines


def live_waits(recording: Recording, now: float) -> list[str]:
    sentences = []
    for stall in waits.stalls(recording)[:8] if recording.manifest.source != "dump" else ():
        seen = recording.ranks[stall.awaited[0]].run.current_sample
        if now - stall.since < _WORTH_MENTIONING or set(stall.awaited) & set(stall.waiting):
            continue
        sentence = f"{who(stall.waiting, 'has', 'have')} waited {now - stall.since:.0f} s for {who(stall.awaited)}"
        if seen and seen.stack:
            which = ", which is" if len(stall.awaited) == 1 else f"; rank {stall.awaited[0]} is"
            sentence += f"{which} at {describe.place(seen.stack)} and {STATES[seen.state]}"
        if now - stall.silent_since < _WORTH_MENTIONING:
            sentence += " (it keeps running steps, which hang_timeout takes for progress)"
        sentences.append(sentence + ".")
    return sentences + _live_standstill(recording, now)


def _live_standstill(recording: Recording, now: float) -> list[str]:
    stores = {rank.number: wait for rank in recording.ranks if (wait := rank.store_wait)}
    sentences = [
        f"{who(ranks, 'has', 'have')} waited {now - wait.since:.0f} s for {listing(list(map(repr, wait.keys)), 3)} "
        f"in a store{describe.at(wait.stack)}."
        for ranks, wait in group_ranks(stores, lambda wait: (wait.keys, wait.stack))[:4]
        if now - wait.since >= _WORTH_MENTIONING
    ]
    still = None if recording.interrupted else waits.standstill(recording)  # an interrupt has its own table
    seen = {rank: it for rank in still.ranks if (it := recording.ranks[rank].run.current_sample)} if still else {}
    if sentences or not still or [rank for rank, it in seen.items() if it.state == "idle"] != still.ranks:
        return sentences
    places = group_ranks({rank: describe.place(it.stack) for rank, it in seen.items()})[:4]
    where = ", and ".join(f"{who(ranks, 'was', 'were')} last seen idle at {place}" for ranks, place in places)
    return [f"no rank has made progress for {now - still.since:.0f} s: {where}."]
