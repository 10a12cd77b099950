"""Flame graphs, from made-up samples."""

from collections import Counter

import pytest

from distdebug.errors import UsageError
from distdebug.recording import events as ev
from distdebug.views.profile import Profile


def test_a_flame_graph_escapes_code_and_reaches_the_users_frames_in_a_deep_model():
    plumbing = tuple(ev.Frame("torch/module.py", 1, f"Module.{name}") for name in ("_wrapped_call_impl", "_call_impl"))
    stack = (*(*plumbing, ev.Frame("torch/layer.py", 1, "forward")) * 20, ev.Frame("net.py", 7, "f", "a <b> c", True))
    profile = Profile({0: Counter({stack: 5})})
    assert "net.py:7 a &lt;b&gt; c" in profile._repr_html_()
    with pytest.raises(UsageError, match="Rank 1"):
        profile.svg(1)
