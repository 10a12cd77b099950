"""Fills the tables of findings.md from the rules' declarations. `make docs` runs it."""

import re
from pathlib import Path

import distdebug.diagnose  # noqa: F401  (it imports the rules)
from distdebug.diagnose.registry import RULES

PAGE = Path(__file__).with_name("findings.md")
_TABLE = re.compile(r"(<!-- rules: ([\w ]+) -->\n)(?:\|.*\n)*")


def table(families):
    helps = {}
    for rule in sorted(RULES, key=lambda rule: rule.stage.value):
        if rule.family in families:
            helps.setdefault((rule.id, rule.severity), []).append(rule.help)
    rows = [f"| `{id}` | {severity} | {' '.join(texts)} |\n" for (id, severity), texts in helps.items()]
    return "| Rule | Severity | What happened |\n|---|---|---|\n" + "".join(rows)


def filled():
    return _TABLE.sub(lambda match: match[1] + table(match[2].split()), PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(filled())
