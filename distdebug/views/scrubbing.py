"""Removes secrets and home paths from text, and counts what it removed."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from distdebug.recording import environment
from distdebug.recording import events as ev

REMOVED = "[removed]"
_VOCABULARY = ("bos", "eos", "pad", "unk", "sep", "cls", "mask", "start", "end", "stop", "special", "image")
"""The names of a tokenizer's tokens, such as `eos_token`, which are no secret and which the code needs."""
_TOKEN = "token" + "".join(rf"(?<!\b{word}[_-]token)" for word in _VOCABULARY)
_NAMED = rf"(?i:{_TOKEN}|secret|password|passwd|api[_-]?key|access[_-]?key|secret[_-]?key)"
# Each pattern's one group is the part that is removed.
_PATTERNS = {
    "private key": r"-----BEGIN [A-Z ]*PRIVATE KEY-----([A-Za-z0-9+/=\s\\]{16,})",
    "access token": r"\b((?:hf_(?=[^\W_]{16,}\b|[^\W_]{30})|sk-(?=[\w-]*\w{16})|gh[pousr]_|github_pat_|glpat-"
    r"|xox[abprs]-|AIza|pypi-)(?=[\w-]*[A-Z0-9])[\w-]{16,}"
    r"|A[KS]IA[0-9A-Z]{16}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,})",
    "authorization header": r"\b(?:Bearer|Basic) ((?=\S*\d)[\w.~+/=-]{16,})",
    "password in a URL": r"://[^\s/:@]{0,100}:([^\s/@{}$\[]{1,200})@",
    "quoted secret": _NAMED + r"""["']?\]?(?:: str)? ?[=:] ?["']([^\s"'<\[{][^\s"'{]{7,})["']""",
    "secret after its name": _NAMED + r"(?:=|: | )((?=[\w+/=-]*\d)[\w+/=-]{16,})(?![\w(\[.])",
    "default of a secret variable": rf"""(?:setdefault|putenv|getenv|environ\.get)\(["']\w*?{_NAMED}["'], ?["']"""
    r"""([^\s"'<\[{]{8,})["']""",
    "AWS key": r"(?i:secret_access_key|aws_session_token) = ([A-Za-z0-9/+=]{30,})",
    "signature in a URL": r"[?&](?i:sig|(?:x-amz-|x-goog-)?signature)=([\w%+/=~-]{16,})",
    "wandb key": r"""wandb\.login\([^()]{0,200}?\bkey ?= ?["'](\w{20,})""",
}
_COMPILED = {kind: re.compile(pattern) for kind, pattern in _PATTERNS.items()}


class Scrubber:
    def __init__(self, configured: ev.Configured | None, earlier: Iterable[ev.Configured] = ()) -> None:
        """`earlier` are the job's environments from before it was restarted."""
        self.removed: Counter[str] = Counter()
        self.changed_lines: set[str] = set()
        """The lines of recorded values that were changed, as they now read."""
        # The job's environment may be long gone, and this process's may be what a recording without one had.
        salt = configured.salt if configured else ""
        known = {(secret, each.salt) for each in (configured, *earlier) if each for secret in each.secrets}
        known |= {(secret, salt) for secret in environment.secrets_in(os.environ, salt)}
        self._secrets = sorted((it for it in known if it[0].lead and it[0].length > 0), key=lambda it: -it[0].length)
        own = [re.escape(str(Path.home()))] if len(Path.home().parts) > 1 else []
        homes = "|".join([*own, r"/(?:home|Users)/[\w.@-]+"])
        self._home = re.compile(rf"(?<![\w.~-])(?:{homes})(?![\w.-])")

    def text(self, text: str) -> str:
        """Scrub a text, keeping every line at its number."""
        for secret, salt in self._secrets:
            text = self._without(secret, salt, text)
        for kind, pattern in _COMPILED.items():
            text = pattern.sub(lambda match, kind=kind: self._cut(kind, match), text)  # type: ignore[misc]
        text, homes = self._home.subn("~", text)
        self.removed.update({"home path": homes} if homes else {})
        return text

    def value(self, value: Any, name: str = "") -> Any:
        """Scrub any JSON value. A string is also judged by the key, or the flag, that comes before it."""
        if isinstance(value, dict):
            return {self.text(key): self.value(item, key) for key, item in value.items()}
        if isinstance(value, list):
            flags = ["", *(item if isinstance(item, str) and item.startswith("--") else "" for item in value)]
            return [self.value(item, flag) for item, flag in zip(value, flags, strict=False)]
        if not isinstance(value, str):
            return value
        quoted = value[:1] in ("'", '"')
        is_named = (quoted or name.startswith("--")) and environment.SECRET_NAME.search(name.replace("-", "_"))
        if name.strip("-").replace("-", "_").removesuffix("_token") in _VOCABULARY:
            return self.text(value)
        if is_named and len(value) >= 10 and "=" not in name and not value.lstrip("'\"").startswith(("<", "[", "-")):
            self.removed["variable or argument with a secret's name"] += 1
            return repr(REMOVED) if quoted else REMOVED
        if (clean := self.text(value)) != value:
            self.changed_lines |= {line.strip() for line in set(clean.split("\n")) - set(value.split("\n"))}
        return clean

    def _cut(self, kind: str, match: re.Match[str]) -> str:
        self.removed[kind] += 1
        start, end = (position - match.start() for position in match.span(1))
        return match[0][:start] + REMOVED + "\n" * match[1].count("\n") + match[0][end:]

    def _without(self, secret: ev.Secret, salt: str, text: str) -> str:
        kept, done, start = [], 0, text.find(secret.lead)
        while start >= 0:
            if length := self._length_at(secret, salt, text, start):
                self.removed[f"value of ${secret.name}"] += 1
                kept += [text[done:start], REMOVED, "\n" * text.count("\n", start, start + length)]
                done = start + length
            start = text.find(secret.lead, max(start + 1, done))
        return "".join([*kept, text[done:]]) if kept else text

    def _length_at(self, secret: ev.Secret, salt: str, text: str, start: int) -> int:
        if environment.hashed(text[start : start + min(secret.length, environment.HEAD)], salt) != secret.head:
            return 0
        candidate = text[start : start + secret.length]
        if environment.hashed(candidate, salt) == secret.whole:
            return secret.length
        # A long one may have been cut short, in a variable's summary or by the program.
        return len(match[0]) if (match := re.match(r"[\w+/=.-]+(?=…|['\"]|$|\s)", candidate)) else 0
