"""Finds secrets in a text: by their format, by the name that they are given, or because they are already known."""

import json
import re
import shlex
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from os.path import commonprefix
from typing import Literal, NamedTuple
from urllib.parse import quote, quote_plus, unquote

REMOVED = "[removed]"
NAMED = "value with a secret's name"


class Found(NamedTuple):
    start: int
    end: int
    kind: str


# Each pattern's one group is the secret.
_FORMATS = {
    "private key": r"-----BEGIN [A-Z ]*PRIVATE KEY-----([A-Za-z0-9+/=\s\\]{16,})",
    "access token": r"\b((?:hf_(?=[^\W_]{16,}\b|[^\W_]{30})|sk-(?=[\w-]{0,200}\w{16})|gh[pousr]_|github_pat_|glpat-"
    r"|xox[abprs]-|AIza|pypi-|[sr]k_live_)(?=[\w-]{0,200}[A-Z0-9])[\w-]{16,}"
    r"|A[KS]IA[0-9A-Z]{16}|(?<!-)eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,})",
    "authorization header": r"\b(?:Bearer|Basic) ((?=\S{0,200}\d)[\w.~+/=-]{16,})",
    "credentials in a header": r"""(?i:authorization)\\?["']?\]? ?[:=] ?\\?["']?(?:Bearer|Basic|Token) """
    r"((?![a-z]+\b(?![.~+/=-]))[\w.~+/=-]{6,})",
    "password in a URL": r"://[^\s/:@]{0,100}:(?!\d{1,5}…)([^\s/@{}$\[]{1,200})[@…]",  # a variable's text may be cut
    "signature in a URL": r"[?&](?i:sig|(?:x-amz-|x-goog-)?signature)=([\w%+/=~-]{16,})",
    "argument of a login": r"login ((?=[\w-]{0,200}\d)[\w-]{20,})",
}
_COMPILED = {kind: re.compile(pattern) for kind, pattern in _FORMATS.items()}

_HINT = re.compile(r"token|secret|pass|pwd|key|credential", re.IGNORECASE)
_NAME = re.compile(r"[\w.-]{0,60}")
_ABOUT = "file|path|dir|env|var|name|prompt|len|length|field|id|type|url|stdin|header|required|min|max|col|column"
_SURE = re.compile(
    rf"(passw(or)?d|pass_?phrase|api_?key)\d*(_(?!({_ABOUT})s?$)[a-z\d]+)?$|(secret|credentials?|(^|_)pwd)$"
    r"|(db|database|pg|mysql|redis|smtp|ftp|ssh|admin|user|proxy)_?pass$"
    r"|(secret|access|private|auth|signing|encryption|license|account|wandb)_?key$"
    r"|(access|auth|api|hf|hub|bearer|refresh|session|github|gitlab|slack|secret|private)_?token$"
)
_SPECIAL_TOKEN = re.compile(r"(^|_)(bos|eos|pad|unk|sep|cls|mask|start|end|stop|special|image)_token$")
_STAND_IN = re.compile(r"\[removed\]|<.*>|\$?\{.*\}|\$[A-Z_]+|%(\(\w+\))?s|[*?.]*|(?i:none|null|true|false|str)")
_TO_BE_FILLED = re.compile(r"\[removed\]|\$?\{|<|%[s(]|\$[A-Z_]+\b")
_KEY_FILE = re.compile(r"(~|\.\.?)/.*|/(home|Users|root|etc|tmp|mnt|run|var|opt)(/.*)?|.*\.(pem|key|json|ya?ml|txt)")
_VOCABULARY = re.compile(r"[A-Za-z][a-z]{0,13}|[<\[{#].*|[\w.]+[(\[].*|[-+]?[\d.,]{1,24}(e[-+]?\d+)?[a-z/%]{0,4}")
"""What else goes by the name of a token: a word, a special token, an expression, or a number for each token."""

_STRING = (
    r"""(?P<prefix>[rbufRBUF]{0,2})(?P<quote>"{3}|'{3}|\\?["'])"""
    r"""(?P<value>(?:(?<="{3}|'{3})(?s:.){0,8000}?)|(?:\\.|[^\\\n]){0,8000}?)(?:(?P=quote)|…)"""
)
_CLOSED = r"""\\?["']?\]?"""
_ASSIGNED = re.compile(
    rf"{_CLOSED}[ \t]*(?::[ \t]*[\w.\[\], |]{{1,60}}=|[:=!]?=|:|\.{{3,}})[ \t]*(?:\w*Secret\w*\(|\(\s*)?{_STRING}"
)
_AFTER_FLAG = re.compile(rf"""(?:\\?["'],(?:[^()]{{0,200}}?\bdefault ?=)?\s*| +){_STRING}""")
_DEFAULT = re.compile(rf"""["'](?:,\s*(?:default ?= ?)?|\) or ){_STRING}""")
_LOOKUP = re.compile(r"""(?:setdefault|putenv|getenv|\.get)\(\s*["']$""")
_LOGIN = re.compile(
    r"(?:login\((?:[^()]{0,200}?\b(?:key|token) ?= ?|\s*(?:[^(),=]{1,100},\s*)?)"
    rf"|(?:\bauth ?= ?|BasicAuth)\([^(),]{{1,100}},\s*){_STRING}(?=,?\s*\)|,\s*\w+ ?=)"
)
_TARGET = r"[\w.]{1,60}"
_ITEM = r"""[rbRB]?"[^"\n]{0,2000}"|[rbRB]?'[^'\n]{0,2000}'|""" + _TARGET
_ITEMS = rf"(?:{_ITEM})(?:,\s*(?:{_ITEM})){{0,50}}"
_UNPACKED = re.compile(
    rf"[ \t]*\(?(?P<names>{_TARGET}(?:, ?{_TARGET}){{1,9}})\)? ?= ?\(?(?P<items>{_ITEMS})\)?[ \t]*(?:#.*)?$",
    re.MULTILINE,
)
_LISTED = re.compile(rf"{_CLOSED}(?:: ?[\w.\[\], ]{{1,60}})? ?[:=] ?[\[({{]\s*(?P<items>{_ITEMS}),?\s*[\])}}]")
_UNQUOTED = re.compile(
    r"(?P<joint>[ \t]{0,80}(?:=|:(?=[ \t])|\.{3,})[ \t]{0,80}| +)"
    r"""(?P<word>[^\s"'`=\\-][^\s"'`\\]{0,2000})(?P<rest>[^\n\r]{0,200})"""
)
_LAST_WORD = re.compile(r"""\s*$|["'`\\]| +-|\s+[\w.-]+[=:]""")
_LITERAL = re.compile(
    r"""#.*|^[ \t]*[!%]\w.*|("{3}|'{3})(?s:\\.|[^\\])*?\1|(["'])(?:\\(?s:.)|[^\\\n])*?\2""", re.MULTILINE
)
_QUOTED_CODE = re.compile(
    r'File "[^"\n]{0,500}", line \d+.*((?:\n(?:\[rank\d+\]: )?    .*)+)|(?:\.py|In\[\d+\]):\d+  (.*)'
)
_WORD = re.compile(r"[^\W\d_]{1,11}|\d{1,11}|.{1,5}")
_EDGE_BEFORE = re.compile(r"(?<=\\[nrt])|(?<![\w-])(?<!\d\.)")
_EDGE_AFTER = re.compile(r"(?!\w|\.\d)")
_SHORTEST = 3
_DISTINCT = 8
"""So many characters of a secret do not occur by chance, in a longer word or before a `…`."""


@lru_cache(maxsize=4096)
def _naming(name: str) -> Literal["secret", "token", ""]:
    """Tell what a name such as `db.password`, `--api-key` or `accessToken` says of its value."""
    snake = re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", "_", name).lower().strip("_")
    if _SURE.search(snake):
        return "secret"
    return "token" if snake.endswith("token") and not _SPECIAL_TOKEN.search(snake) else ""


def is_secret(name: str, value: str) -> bool:
    """Judge a value by its name. A `token` may be a tokenizer's, so there the value has to look like a secret too."""
    naming = _naming(name)
    if not naming or _STAND_IN.fullmatch(value):
        return False
    if naming == "token":
        return len(value) >= 8 and value.isascii() and value.split() == [value] and not _VOCABULARY.fullmatch(value)
    names_a_variable = value.isupper() and value.isidentifier() and _naming(value) and not value[-1].isdigit()
    return not names_a_variable and ("pass" in name.lower() or not _KEY_FILE.fullmatch(value))


def is_word(value: str) -> bool:
    """Whether a value is so short or so plain that it may be an ordinary word or number."""
    return bool(_WORD.fullmatch(value))


class Text:
    """A text to search. It is Python code, or else it may quote some, as a traceback or a finding does."""

    def __init__(self, text: str, *, is_code: bool) -> None:
        self.text = text
        self._is_code = is_code

    def secrets(self) -> Iterator[Found]:
        """Yield the secrets that their format or their name gives away."""
        text = self.text
        for kind, pattern in _COMPILED.items():
            yield from (Found(*match.span(1), kind) for match in pattern.finditer(text))
        for match in _LOGIN.finditer(text):
            if self._is_string(match) and is_secret("password", match["value"]):
                yield Found(*match.span("value"), "argument of a login")
        end = 0
        for hint in _HINT.finditer(text):
            if hint.start() >= end:
                before, after = _run(text[max(hint.start() - 60, 0) : hint.start()][::-1]), _run(text, hint.start())
                start, end = hint.start() - len(before), hint.start() + len(after.rstrip("."))
                if _naming(name := text[start:end]):
                    unpacked = self._unpacked(start)
                    yield from self._value_of(start, end) if unpacked is None else unpacked
                yield from self._listed(name.rstrip("sS"), end)

    def can_hide(self, start: int, end: int) -> bool:
        """Whether a known secret's characters are the secret here, and not part of a word, or a name in the code."""
        value = self.text[start:end]
        stands_alone = _EDGE_BEFORE.match(self.text, start) and _EDGE_AFTER.match(self.text, end)
        if len(value) < _DISTINCT and is_word(value) and not stands_alone:
            return False
        is_name = len(value) < 20 and re.fullmatch(r"[\w.]+", value)
        return not (is_name and self._is_code and (self._is_syntax(start) or self.text[start - 1 : start] == "{"))

    def _strings(self, match: re.Match[str]) -> list[tuple[int, str] | None]:
        """Return where each of a match's items begins and what it holds, or None for one that is not a string."""
        items = re.compile(_ITEM).finditer(self.text, *match.span("items"))
        values = ((it, it[0].lstrip("rbRB")[1:-1]) for it in items)
        return [(it.end() - 1 - len(value), value) if it[0][-1] in "\"'" else None for it, value in values]

    def _listed(self, singular: str, end: int) -> Iterator[Found]:
        """Find the secrets in `api_keys = ["x", "y"]`. A word in such a list is more likely to be the name of one."""
        if _naming(singular) == "secret" and (match := _LISTED.match(self.text, end)):
            for at, value in filter(None, self._strings(match)):
                if is_secret(singular, value) and not (is_word(value) or _naming(value)):
                    yield Found(at, at + len(value), NAMED)

    def _unpacked(self, start: int) -> list[Found] | None:
        """Find the secrets in a line such as `user, password = "me", "x"`. Returns None for any other line."""
        nearest = max(start - 200, 0)
        match = _UNPACKED.match(self.text, max(self.text.rfind("\n", nearest, start) + 1, nearest))
        names, items = (match["names"].split(","), self._strings(match)) if match else ([], [])
        if not match or start >= match.end("names") or len(names) != len(items) or not any(items):
            return None
        secrets = (it for name, it in zip(names, items, strict=True) if it and is_secret(name.strip(), it[1]))
        return [Found(at, at + len(value), NAMED) for at, value in secrets]

    def _value_of(self, start: int, end: int) -> Iterator[Found]:
        text, name = self.text, self.text[start:end]
        patterns = [_ASSIGNED, *[_AFTER_FLAG] * name.startswith("--")]
        patterns += [_DEFAULT] if _LOOKUP.search(text, max(start - 40, 0), start) else []
        for match in filter(None, (pattern.match(text, end) for pattern in patterns)):
            is_flag = match.re is _AFTER_FLAG and match["value"].startswith("-")
            if self._is_string(match) and is_secret(name, match["value"]) and not is_flag:
                yield Found(*match.span("value"), NAMED)
            return
        if (bare := _UNQUOTED.match(text, end)) and not self._is_syntax(first := bare.start("word")):
            value = self._unquoted(start, name, bare)
            if value and is_secret(name, value):
                yield Found(first, first + len(value), NAMED)

    def _unquoted(self, start: int, name: str, match: re.Match[str]) -> str:
        """Return the value in `name=value`, `name: value` or `--name value`, unless that is only a sentence."""
        joint, rest, before = match["joint"].strip(), match["rest"], self.text[max(start - 80, 0) : start]
        word = re.sub(r"&\w+=.*", "", match["word"]) if before.endswith(("?", "&")) else match["word"]
        if _TO_BE_FILLED.match(word):
            return ""
        is_setting = joint and not self._is_code and not before.rpartition("\n")[2].strip()
        if is_setting and word == match["word"] and not re.search(r"[=:,#]", rest) and _naming(name) == "secret":
            return (word + rest).rstrip()  # a line of a config, whose value may have spaces
        bare = word.rstrip(",;)]}")
        if not joint and not name.startswith("--"):
            return bare if re.fullmatch(r"(?=.*\d)[\w+/=-]{16,}", bare) else ""
        is_prose = joint != "=" and bare.rstrip(".").isalpha() and is_word(bare.rstrip("."))
        return "" if is_prose and (bare.endswith(".") or (bare == word and not _LAST_WORD.match(rest))) else bare

    def _is_string(self, match: re.Match[str]) -> bool:
        """Whether a match's quotes enclose a constant, unlike those in `input("Password: ") + "x"`."""
        closes_one = match.end("quote") in self._layout[2]
        return not closes_one and not ("f" in match["prefix"].lower() and "{" in match["value"])

    def _is_syntax(self, position: int) -> bool:
        """Whether a position is in code, and outside its strings and comments."""
        code, literals, _ = self._layout
        return bisect_right(code, position) % 2 == 1 and bisect_right(literals, position) % 2 == 0

    @cached_property
    def _layout(self) -> tuple[list[int], list[int], set[int]]:
        """The bounds of the stretches of code, the bounds of their strings and comments, and where those end."""
        text = self.text
        code = [(0, len(text))] if self._is_code else [it.span(it.lastindex or 0) for it in _QUOTED_CODE.finditer(text)]
        literals = [bound for span in code for match in _LITERAL.finditer(text, *span) for bound in match.span()]
        return [bound for span in code for bound in span], literals, set(literals[1::2])


def _run(text: str, start: int = 0) -> str:
    return match[0] if (match := _NAME.match(text, start)) else ""


def spellings(written: str) -> set[str]:
    """Return the ways in which a program may write a secret: plain, in a repr, in JSON, in a URL or for a shell."""
    values = {written, unquote(written)}
    with suppress(UnicodeError):
        if re.fullmatch(r"""(?:[^\\]|\\[\\'"nrtxu])*""", written):
            values.add(written.encode("latin-1", "backslashreplace").decode("unicode_escape"))
    if "\n" in written or "\\n" in written:
        values |= {line for value in values for line in value.split() if len(line) >= 16 and "---" not in line}
    found = set(values)
    for value in (it for it in values if it.isprintable() and not (it.isascii() and it.isalnum())):
        quoted = (repr(value), ascii(value), repr(value.encode())[1:], json.dumps(value))
        found |= {text[1:-1] for text in quoted} | {repr(text)[2:-2] for text in quoted}
        found |= {quote(value), quote(value, safe=""), quote_plus(value), shlex.quote(value).strip("'")}
    return {text for text in found if len(text.strip()) >= _SHORTEST and text not in REMOVED}


class Known:
    """Finds any of some texts, also if `…` cuts it short, in a time that hardly grows with their number."""

    def __init__(self, kinds: Mapping[str, str]) -> None:
        self._kinds = dict(kinds)
        self._sorted = sorted(kinds)
        self._longest = max(map(len, kinds), default=0)
        self._leads = {text[:_SHORTEST] for text in kinds}
        classes = "".join(f"[{re.escape(''.join(set(column)))}]" for column in zip(*self._leads, strict=True))
        self._candidates = re.compile(f"(?=({classes}))")

    def __contains__(self, text: str) -> bool:
        return text in self._kinds

    def find(self, text: str) -> Iterator[Found]:
        for match in self._candidates.finditer(text) if self._kinds else ():
            if match[1] in self._leads:
                start = match.start()
                yield from (Found(start, start + n, kind) for n, kind in self._at(text[start : start + self._longest]))

    def _at(self, window: str) -> Iterator[tuple[int, str]]:
        if (cut := window.find("…")) >= _DISTINCT:
            index = bisect_left(self._sorted, window[:cut])
            yield from ((cut, self._kinds[it]) for it in self._sorted[index : index + 1] if it.startswith(window[:cut]))
        # A text that begins the window also begins the last text that sorts before the window.
        while index := bisect_right(self._sorted, window):
            nearest = self._sorted[index - 1]
            if window.startswith(nearest):
                yield len(nearest), self._kinds[nearest]
            window = commonprefix([nearest[:-1], window])  # noqa: RUF071  (these are not paths)
