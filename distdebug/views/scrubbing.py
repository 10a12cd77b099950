"""Removes secrets and home paths from text, and counts what it removed."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from distdebug.recording import environment
from distdebug.recording import events as ev
from distdebug.recording.folder import COMMAND, Folder
from distdebug.recording.logs import Log
from distdebug.recording.model import Recording
from distdebug.recording.provenance import Command
from distdebug.text import controls, secrets
from distdebug.text.secrets import NAMED, Found, Known, Text
from distdebug.text.secrets import REMOVED as REMOVED
from distdebug.text.words import count

# Commands to a terminal, also as a repr writes them, and other characters that split a word without showing.
_UNSEEN = re.compile(
    rf"{controls.SEQUENCE.pattern}|\x9b[\d;]*[A-Za-z]|[\0-\x08\x7f-\x9f\u200b-\u200f\u202a-\u202e\u2066-\u2069]"
    r"|\\(?:(?:x1b|033|u001b)(?:\[[\d;?]*[A-Za-z]|\][^\\\n]{0,500}\\(?:x07|u0007|x1b\\{1,2})|\(B)"
    r"|x9b[\d;]*[A-Za-z]|x0[0-8]|u20(?:0[b-f]|2[a-e]|6[6-9]))"
)
_REPR = re.compile(r"""(b?(['"]))(.*?)(\2|…)""", re.DOTALL)
_SETTING = re.compile(r"""(?:--[\w-]+=(?=[\w.+-]+=))?\+*([\w.-]+)=(["']?)(.+)\2""", re.DOTALL)
_RANDOM = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d+=]{20,}")
_CODE_FIELDS = ("code", "modules")
_VARIABLE_FIELDS = ("assigned", "env")
_LOG_BYTES = 1 << 18


@dataclass(frozen=True)
class Context:
    """The places that give a job's secrets away. What is found there is removed wherever else it stands."""

    environments: Sequence[ev.Configured] = ()
    events: Sequence[ev.Event] = ()
    folder: Folder | None = None
    nproc: int = 0
    commands: Sequence[Command] = ()
    sources: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, recording: Recording, folder: Folder) -> "Context":
        """Only copy references, because every report of every cell takes a context, and few are shared."""
        origin = recording.provenance
        failures = [rank.run.outcome for rank in recording.ranks if isinstance(rank.run.outcome, ev.Failed)]
        environments = [it for it in (origin.configured, *origin.earlier) if it]
        return cls(environments, failures, folder, len(recording.ranks), origin.commands[:], dict(recording.sources))

    def all_events(self) -> Iterator[ev.Event]:
        yield from (ev.RecipeAdded(command.recipe) for command in self.commands)
        yield from (ev.Source(*source) for source in self.sources.items())
        yield from self.events

    def log_ends(self) -> Iterator[str]:
        """Yield the last lines of each log, and the first, where a job prints its settings."""
        most = max(_LOG_BYTES // (self.nproc + 1), 1 << 12)
        for log in (Log(self.folder, rank) for rank in (*range(self.nproc), COMMAND)) if self.folder else ():
            if log.size() <= 2 * most:
                ends = [log.read(0, 2 * most)]
            else:
                ends = [log.read(0, most).rpartition(b"\n")[0], log.read(log.size() - most, most).partition(b"\n")[2]]
            yield from (data.decode(errors="backslashreplace") for data in ends)


class Scrubber:
    """Remembers each secret that it finds. After `start_over`, it removes those also where nothing gives them away."""

    def __init__(self, configured: ev.Configured | None, earlier: Iterable[ev.Configured] = ()) -> None:
        """`earlier` are the job's environments from before it was restarted."""
        self.removed: Counter[str] = Counter()
        self.changed_lines: set[str] = set()
        """The lines of recorded values that were changed, as they now read."""
        self._seen: dict[str, str] = {}
        """The secrets that were found, each with its kind."""
        # The job's environment may be long gone, and this process's may be what a recording without one had.
        self._hashed = {(it, each.salt) for each in (configured, *earlier) if each for it in each.secrets if it.lead}
        for secret in environment.secrets_in(os.environ, ""):
            self._seen[os.environ[secret.name]] = _kind_of(secret)
        self._learn()
        own = [re.escape(str(Path.home()))] if len(Path.home().parts) > 1 else []
        homes = "|".join([*own, r"/(?:home|Users)/[\w.@-]+"])
        self._home = re.compile(rf"(?<![\w.~-])(?:{homes})(?![\w.-])")

    @classmethod
    def knowing(cls, *contexts: Context) -> "Scrubber":
        scrubber = cls(None, [it for context in contexts for it in context.environments])
        for context in contexts:
            for event in context.all_events():
                scrubber.event(msgspec.json.decode(msgspec.json.encode(event)))
            for text in context.log_ends():
                scrubber.text(text)
        scrubber._learn()
        return scrubber

    def start_over(self) -> bool:
        """If secrets were found that the texts so far may hold elsewhere, get ready to scrub them again, and say so."""
        if has_new := len(self._seen) > self._learnt:
            self._learn()
        return has_new

    def _learn(self) -> None:
        self._learnt = len(self._seen)
        self._known = Known({it: kind for value, kind in self._seen.items() for it in secrets.spellings(value)})
        self.removed.clear()
        self.changed_lines.clear()

    def whole(self, text: str) -> str:
        """Scrub a text that is shared on its own, so that what one line gives away is removed from all."""
        clean = self.text(text)
        return self.text(text) if self.start_over() else clean

    def summary(self) -> list[str]:
        return [f"{kind}, in {count(n, 'place')}" for kind, n in sorted(self.removed.items())]

    def text(self, text: str, *, is_code: bool = False) -> str:
        """Scrub a text, keeping every line at its number. A line that had a secret among colours loses the colours."""
        if (plain := _UNSEEN.sub("", text)) != text:
            versions = (it.split("\n") for it in (text, plain, self._without_secrets(plain, is_code)))
            text = "\n".join(old if new == bare else new for old, bare, new in zip(*versions, strict=True))
        text, homes = self._home.subn("~", self._without_secrets(text, is_code))
        self.removed.update({"home path": homes} if homes else {})
        return text

    def event(self, event: dict[str, Any]) -> dict[str, Any]:
        """Scrub an event's JSON, and drop what would recognise the environment's secrets."""
        code = "text" if event.get("event") == "Source" else ""
        kept = (key for key in event if key not in ("secrets", "salt"))
        return {key: self._value(event[key], key, "", is_code=key == code) for key in kept}

    def _value(self, value: Any, name: str, parent: str, *, is_code: bool) -> Any:
        """Scrub any JSON value. `name` is its key, and `parent` is the key above that."""
        is_code = is_code or name in _CODE_FIELDS
        match value:
            case str():
                clean = self._named(value, name, is_bare=parent in _VARIABLE_FIELDS) or self._string(value, is_code)
                if clean != value:
                    self.changed_lines |= {line.strip() for line in set(clean.split("\n")) - set(value.split("\n"))}
                return clean
            case dict():
                expressions = ("name", "args", "kwargs") if value.get("kind") in ("function", "spawn", "push") else ()
                return {
                    self._string(key, False): self._value(item, key, name, is_code=is_code or key in expressions)
                    for key, item in value.items()
                }
            case [str(), int(), str(), str(), *_]:  # a Frame, whose function and line are code
                return [self._value(item, "", name, is_code=index > 1) for index, item in enumerate(value)]
            case list():
                return [
                    self._argument(item, before) or self._value(item, "", name, is_code=is_code)
                    for item, before in zip(value, ["", *value], strict=False)
                ]
        return value

    def _string(self, value: str, is_code: bool) -> str:
        # A password such as "user" or "root" must not damage the format.
        return value if value in self._known and value in _format_words() else self.text(value, is_code=is_code)

    def _argument(self, word: Any, before: Any) -> str | None:
        """Scrub a word of a command line, if it is `password=...` or follows `--password`. It may have spaces."""
        if not isinstance(word, str):
            return None
        flag = before.strip("'") if isinstance(before, str) else ""
        if flag.startswith("--") and "=" not in flag and not word.lstrip("'").startswith("--"):
            is_expression = flag != before
            if clean := self._named(word, flag, is_bare=not is_expression):
                return clean
        if (match := _SETTING.fullmatch(word)) and self._take(match[1], match[3]):
            return word[: match.start(3)] + REMOVED + word[match.end(3) :]
        return None

    def _named(self, value: str, name: str, *, is_bare: bool) -> str | None:
        """Scrub a variable's value, if its name says that it is a secret. Unless it `is_bare`, it is a repr."""
        if is_bare:
            return REMOVED if self._take(name, value) else None
        if name and (match := _REPR.fullmatch(value)) and self._take(name, match[3]):
            return match[1] + REMOVED + match[2]
        return None

    def _take(self, name: str, value: str) -> bool:
        if not is_named_secret(name, value):
            return False
        self._remember(value, NAMED)
        self.removed[NAMED] += 1
        return True

    def _remember(self, value: str, kind: str) -> None:
        first, *others = value.split() or [""]
        # Where a value has no quotes, only its first word may be the secret.
        for each in (value, *[first] * (bool(others) and not secrets.is_word(first) and not first.isalpha())):
            if each not in self._known:
                self._seen.setdefault(each, kind)

    def _without_secrets(self, text: str, is_code: bool) -> str:
        searched = Text(text, is_code=is_code)
        found = [it for it in (*self._by_hash(text), *self._known.find(text)) if searched.can_hide(it.start, it.end)]
        pieces, done = [], 0
        for start, end, kind in sorted([*found, *searched.secrets()], key=lambda it: (it.start, -it.end)):
            self._remember(text[start:end], kind)
            if start >= done:
                self.removed[kind] += 1
                pieces += [text[done:start], REMOVED]
            pieces.append("\n" * text.count("\n", max(start, done), end))
            done = max(done, end)
        return "".join([*pieces, text[done:]])

    def _by_hash(self, text: str) -> Iterator[Found]:
        for secret, salt in self._hashed:
            start = -1
            while (start := text.find(secret.lead, start + 1)) >= 0:
                if (length := _length_at(secret, salt, text, start)) > 0:
                    yield Found(start, start + length, _kind_of(secret))


def _kind_of(secret: ev.Secret) -> str:
    return f"value of ${secret.name}" if secret.name.isupper() else f"value of `{secret.name}`"


def _length_at(secret: ev.Secret, salt: str, text: str, start: int) -> int:
    if environment.hashed(text[start : start + min(secret.length, environment.HEAD)], salt) != secret.head:
        return 0
    candidate = text[start : start + secret.length]
    if environment.hashed(candidate, salt) == secret.whole:
        return secret.length
    # A long one may have been cut short, in a variable's summary or by the program.
    return len(match[0]) if (match := re.match(r"[\w+/=.-]+(?=…|['\"]|$|\s)", candidate)) else 0


def is_named_secret(name: str, value: str) -> bool:
    """Judge the value of a variable or an argument. Under a name as common as `key`, it has to look random."""
    is_random = environment.SECRET_NAME.search(name.replace("-", "_")) and _RANDOM.fullmatch(value)
    return bool(is_random) or secrets.is_secret(name, value)


@cache
def _format_words() -> frozenset[str]:
    """Return the names of the events' fields, and the words that those are limited to."""
    schema = msgspec.json.encode(msgspec.json.schema_components(ev.Event.__subclasses__()))
    return frozenset(re.findall(r'"(\w+)"', schema.decode()))
