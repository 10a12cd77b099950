"""How numbers and ranks are put into words."""

from distdebug.text.words import spans


def test_spans():
    assert spans([5, 0, 1, 2, 7, 8, 1]) == "0-2, 5, 7-8"
