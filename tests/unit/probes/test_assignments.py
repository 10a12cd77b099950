"""The source names the line that assigned a tensor only where no other line can have."""

import pytest

from distdebug.probes.devices.assignments import of_attribute, of_variable


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("x = a()\nx = b()\nuse(x)", 2),
        ("for x in loader:\n    use(x)", 1),
        ("x = a()\nif c:\n    x = use(x)", 1),
        ("x = a()\nif c:\n    x = x.to(d)\nuse(x)", None),
        ("x = a()\nif c: x = x.to(d)\nuse(x)", None),
        ("for x in loader:\n    if c: x = x.to(d)\n    use(x)", None),
        ("x = a()\nwhile c:\n    use(x)\n    x = b()", None),
        ("x = a()\nx = b(); use(x)", None),
        ("x = a()\ndef f(x):\n    use(x)", None),
    ],
)
def test_a_variable(source, line):
    use = next(number for number, text in enumerate(source.splitlines(), 1) if "use(" in text)
    assert of_variable(source, "x", use) == line


def test_an_attribute():
    source = "self.mask = None\nself.mask = torch.ones(2)"
    assert of_attribute({"a.py": source}, "mask") == ("a.py", 2)
    assert of_attribute({"a.py": source, "b.py": "model.mask = other"}, "mask") is None
