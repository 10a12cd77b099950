"""Which changes to a class of the notebook count as an edit."""

import pickle

import pytest
import torch

from distdebug.launcher import definitions


@pytest.fixture
def notebook(monkeypatch):
    names = {"__name__": "__main__", "torch": torch}
    monkeypatch.setattr(definitions, "namespace", lambda: names)
    return names


@pytest.mark.parametrize(
    ("body", "old", "new"),
    [
        ("options = dict(lr={})", "1", "2"),
        ("dtype = torch.{}", "float32", "float16"),
        ("activation = torch.nn.{}", "ReLU", "GELU"),
        ("class Inner: width = {}", "1", "2"),
        ("best = float('{}')", "nan", "inf"),
        ("def run(self, *, dtype=torch.{}): pass", "float32", "float16"),
    ],
)
def test_an_edit_counts_and_the_same_cell_again_does_not(notebook, body, old, new):
    cell = f"class Config:\n    {body}".format
    exec(cell(old), notebook)
    sent = definitions.as_sent({7: notebook["Config"]})
    exec(cell(old), notebook)
    assert definitions.changed(sent) == {}
    exec(cell(new), notebook)
    assert definitions.changed(sent) == {7: "Config"}


def test_a_class_that_is_changed_in_place_counts_and_one_that_is_only_pickled_does_not(notebook):
    exec("class Config:\n    registry = {}\nConfig.registry.update(cls=Config, all=Config.registry)", notebook)
    sent = definitions.as_sent({7: notebook["Config"]})
    notebook["Config"]().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    assert definitions.changed(sent) == {}
    exec("Config.run = lambda self: 1", notebook)
    assert definitions.changed(sent) == {7: "Config"}
