"""The renamer that the renaming test relies on."""

import re

import pytest
from renaming import SCHEMES, rename

SOURCE = """\
import math, os.path as paths
from functools import partial
class Shape:
    def __init__(self, side):
        self.side = side
    def area(self):
        return self.side**2
def describe(shape, unit="é"):
    try:
        return f"{shape.area() / shape.side:.0f} {unit}" + paths.sep * math.floor(1.5)
    except ZeroDivisionError as error:
        return type(error).__name__
print([partial(describe)(Shape(size)) for size in (0, 2)], describe(Shape(3), unit="m"))
"""


@pytest.mark.parametrize("scheme", SCHEMES.values())
def test_every_own_name_changes_and_the_program_does_not(scheme, capsys):
    renamed = rename(SOURCE, scheme, seed=1)
    assert renamed == rename(SOURCE, scheme, seed=1) and renamed.count("\n") == SOURCE.count("\n")
    assert not re.search(r"\b(paths|Shape|side|area|describe|shape|unit|error|size)\b|math\.|partial\(", renamed)
    exec(renamed, {})
    assert capsys.readouterr().out == "['ZeroDivisionError', '2 é/'] 3 m/\n"
