"""The dashboard's ES modules keep to the one form of import that loader.js can link."""

import re

from distdebug.widgets.dashboard import Dashboard

MODULES = Dashboard.modules.default()


def test_every_import_names_a_sibling_that_exports_it():
    lines = [line for source in MODULES.values() for line in source.splitlines() if line.startswith("import ")]
    assert lines
    for line in lines:
        match = re.fullmatch(r'import \{ (.+) \} from "\./(.+)";', line)
        assert match, line
        exported = re.findall(r"(?m)^export (?:function|const) (\w+)", MODULES[match[2]])
        assert set(match[1].split(", ")) <= set(exported), line
