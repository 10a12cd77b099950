import sys

import pytest


@pytest.fixture(autouse=True)
def without_torch():
    """Unit tests stay fast because they never import torch."""
    had_torch = "torch" in sys.modules
    yield
    assert had_torch or "torch" not in sys.modules, "this test imports torch, so it belongs in tests/integration"
