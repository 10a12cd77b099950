"""`distdebug.span` outside a rank."""

import pytest

import distdebug


def test_a_span_does_nothing_outside_a_rank():
    with distdebug.span("alone"):
        assert distdebug.span("decorated")(abs)(-1) == 1


def test_span_as_a_decorator_needs_a_name():
    assert distdebug.span("load")(lambda: 3)() == 3
    with pytest.raises(distdebug.UsageError, match="needs a name"):
        distdebug.span(print)
