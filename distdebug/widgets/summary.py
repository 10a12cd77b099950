"""The data for the top of the dashboard: a chip for each rank, a card for each finding, and the buttons."""

import re
from typing import Any, NamedTuple

from distdebug.diagnose import describe, findings
from distdebug.diagnose.errors import lost_peer
from distdebug.diagnose.findings import Finding
from distdebug.diagnose.registry import declaration
from distdebug.recording.events import Stack
from distdebug.recording.model import Recording
from distdebug.recording.ranks import Rank
from distdebug.text.controls import visible
from distdebug.text.words import capital, who
from distdebug.views.report import preface, title
from distdebug.views.session import Session
from distdebug.views.timeline import blamed

Data = dict[str, Any]
_EVIDENCE = {"crash": "logs", "device": "placement", "stuck": "stacks", "slow": "timeline", "silent": "timeline"}
_MOST_SPELLED_OUT, _MOST_SINGLED_OUT = 12, 4
DESTRUCTIVE = ("Restart", "Close")
"""The buttons that discard the ranks' variables."""


def summary(session: Session, _query: Data) -> Data:
    with session.read() as recording:
        report = session.report(with_results=False)
        at_fault = blamed(recording, report.findings)
        freed = _freed(session)
        ranks = [] if recording.awaits_ranks else recording.ranks
        chips = [_chip(rank, recording, rank.number in at_fault) for rank in ranks]
        return {
            "title": title(recording),
            "status": report.status,
            "run": recording.run.run,
            "superseded": False,
            "load": load_call(session),
            "ranks": chips,
            "groups": _groups(chips) if len(chips) > _MOST_SPELLED_OUT else [],
            "findings": [_card(finding, freed) for finding in report.findings],
            "preface": preface(recording, report.status),
            "notes": list(map(code_spans, [*report.notes, *_still_waiting(session)])),
            "actions": [label for label in actions(session) if label != "Until"],
            # Hiding it would put Restart under the pointer that has just pressed it.
            "disabled": ["Interrupt"] if freed or report.status == "ok" else [],
            "destructive": () if recording.closed else DESTRUCTIVE,
        }


def _still_waiting(session: Session) -> list[str]:
    recording = session.recording
    waiting = [rank.number for rank in recording.ranks if rank.waits_for]
    if not (session.live and waiting and session.verdict.status == "hung") or recording.closed or recording.interrupted:
        return []
    look = "`distdebug.current().eval(...)`" if recording.run.cell else "`job.eval(...)`"
    advice = f"{look} looks inside the ranks, and Interrupt or a `%%ranks` cell frees them."
    return [f"{capital(who(waiting, 'is', 'are'))} still waiting. {advice}"]


def superseded(last: Data) -> Data:
    """Turn the last summary of a run into what is still true once the ranks have gone on to another."""
    cards = [{**card, "past": card["severity"] == "error"} for card in last["findings"]]
    note = code_spans("The ranks have run other code since. `%distdebug status` shows them as they are now.")
    emptied: Data = {name: [] for name in ("ranks", "groups", "actions")}
    return (
        last
        | emptied
        | {"superseded": True, "status": "interrupted", "findings": cards, "preface": "", "notes": [note]}
    )


def load_call(session: Session) -> str:
    return f"distdebug.load({session.location!r})"


def actions(session: Session) -> list[str]:
    """Return the labels of the buttons that apply to the job as it is now."""
    if not session.live:
        return []
    if session.recording.closed:
        return ["Restart"]
    steps = ["Step", "Until", "Next line", "Step into", "Resume"] if session.verdict.status == "paused" else []
    return [*steps, "Interrupt", *DESTRUCTIVE]


def _freed(session: Session) -> bool:
    """Tell whether an interrupt has ended the run on every rank."""
    recording = session.recording
    return recording.interrupted and not any(rank.run.interrupt_failed for rank in recording.ranks)


def code_spans(text: str) -> list[str]:
    """Split a text at its backticks, so that every second piece is code."""
    return re.split(r"`([^`\n]+)`", visible(text))


def _card(finding: Finding, freed: bool) -> Data:
    # A paragraph with indented lines is a table or quotes code, and has to keep its layout.
    evidence = [
        {"preformatted": text} if re.search(r"(?m)^  ", text) else {"spans": code_spans(text)}
        for text in filter(None, finding.evidence.split("\n\n"))
    ]
    return {
        "severity": finding.severity,
        "past": freed and finding.severity == "error",
        "title": findings.title(finding),
        "summary": code_spans(finding.summary),
        "evidence": evidence,
        "hint": finding.hint and code_spans(finding.hint),
        "tab": _evidence(finding),
        "ranks": finding.ranks,
    }


def _evidence(finding: Finding) -> str:
    rule = declaration(finding.rule, finding.severity)
    return (rule and rule.panel) or _EVIDENCE.get(finding.family, "collectives")


class _Activity(NamedTuple):
    state: str
    """One of a few words, which chooses the chip's colour."""
    what: str
    stack: Stack = ()


def _activity(rank: Rank, recording: Recording) -> _Activity:
    exited, lives_on = rank.exited, not recording.closed
    if lost_peer(rank.error):
        return _Activity("victim", "lost a peer")
    if rank.error:
        return _Activity("failed", rank.error.type, rank.error.stack)
    if exited and not (rank.finished and not recording.run.cell):
        return _Activity("failed", exited.signal or f"exit code {exited.code}")
    if rank.run.interrupt_failed:
        return _Activity("failed", "cannot be interrupted")
    if recording.interrupted:
        return _Activity("idle", "idle" if lives_on else "ended")
    if recording.has_ended(rank):
        return _Activity("done", "idle" if recording.run.cell and lives_on else "done")
    if rank.run.paused:
        return _Activity("paused", "paused", rank.sites[rank.run.paused.site])
    if ops := rank.waits_for:
        return _Activity("waiting", f"{'waits' if lives_on else 'waited'} in {ops[0].call.op}", ops[0].stack)
    return _Activity("running", "running" if rank.started else "starting") if lives_on else _Activity("victim", "ended")


def _chip(rank: Rank, recording: Recording, is_blamed: bool) -> Data:
    state, what, stack = _activity(rank, recording)
    steps = rank.phases.optimizer_steps
    device = rank.placed.expected if rank.placed else rank.gpu_memory[-1].device if rank.gpu_memory else ""
    progress = list(filter(None, (steps and f"step {steps}", device or (rank.started and "cpu"))))
    where = describe.place(stack) if stack else ""
    return {"state": state, "what": what, "where": where, "progress": progress, "blamed": is_blamed}


def _groups(chips: list[Data]) -> list[Data]:
    """Gather the ranks that can share one caption. Ranks that are blamed, or in a rare state, keep their own."""
    few_blamed = sum(chip["blamed"] for chip in chips) <= _MOST_SINGLED_OUT
    # Running ranks are in and out of waits all the time, and the chips must not jump with them.
    moving = any(chip["state"] == "running" for chip in chips)
    alike: dict[tuple[str, str], list[int]] = {}
    for rank, chip in enumerate(chips):
        caption = ("running", "") if moving and chip["state"] == "waiting" else (chip["what"], chip["where"])
        if not (few_blamed and chip["blamed"]):
            alike.setdefault(caption, []).append(rank)
    groups = []
    for (what, where), ranks in alike.items():
        shared = [part for part in chips[ranks[0]]["progress"] if all(part in chips[n]["progress"] for n in ranks)]
        groups.append({"ranks": ranks, "who": who(ranks), "what": what, "where": where, "progress": shared})
    return [group for group in groups if len(group["ranks"]) > _MOST_SINGLED_OUT]
