"""Fills the tables of findings.md from the rules' declarations. `make docs` runs it."""

import re
from pathlib import Path

import distdebug.diagnose  # noqa: F401  (it imports the rules)
from distdebug.diagnose.registry import RULES

PAGE = Path(__file__).with_name("findings.md")
_TABLE = re.compile(r"(<!-- rules: ([\w ]+) -->\n)(?:\|.*\n)*")


def described(rules):
    """Join the helps of the functions that share an id, as their files have them, with the alternatives last."""
    rules = sorted(
        rules, key=lambda it: (it.help.startswith("Or "), it.check.__module__, it.check.__code__.co_firstlineno)
    )
    return " ".join(rule.help for rule in rules)


def table(families):
    by_id = {}
    for rule in sorted(RULES, key=lambda rule: rule.stage.value):
        if rule.family in families:
            by_id.setdefault((rule.id, rule.severity), []).append(rule)
    rows = [f"| `{id}` | {severity} | {described(rules)} |\n" for (id, severity), rules in by_id.items()]
    return "| Rule | Severity | What happened |\n|---|---|---|\n" + "".join(rows)


def filled():
    return _TABLE.sub(lambda match: match[1] + table(match[2].split()), PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(filled())
