"""The rules of `verify`, on made-up gradients of two ranks and of their reference."""

import pytest

from distdebug.diagnose.pipeline import first_answer
from distdebug.diagnose.reference import Compared
from distdebug.diagnose.registry import Stage
from distdebug.recording.traces import Input, Loss, Number, Parameter, Products, Step, Trace

REFERENCE = {"0:embed.weight": (3.0, 4.0), "0:head.weight": (1.0, 2.0)}


def dot(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True))


def step(gradients, inputs, targets, lr, low_precision=False):
    parameters = {name: Parameter(0, 2, dot(it, it), dot(it, it), 1.0) for name, it in gradients.items()}
    loss = Loss(None, None, 1.0, [], [Number(targets, None)], "tokens", False, 1.0, 0)
    settings = [{"lr": lr, "initial_lr": 0.1}]
    return Step(1, 0, "AdamW", {}, parameters, settings, [loss], [[inputs]], low_precision=low_precision)


def findings(change=lambda name, gradient: gradient, *, targets=(8, 8), lr=0.1, total=3.0, low_precision=False):
    theirs = {name: change(name, gradient) for name, gradient in REFERENCE.items()}
    inputs = [Input("a", 4, 1.0, 1.0), Input("b", 4, 2.0, 4.0)]
    job = [
        Trace([step(theirs, *each, lr, low_precision)], models=["model"]) for each in zip(inputs, targets, strict=True)
    ]
    own = step(REFERENCE, Input("ab", 8, total, 5.0), sum(targets), 0.1)
    for name, parameter in own.parameters.items():
        a, b = theirs[name], REFERENCE[name]
        parameter.gradients = [Products((0, 1), dot(a, a), dot(a, b), dot(b, b))]
        parameter.updates = [Products((0, 1), 1.0, 1.0, 1.0)]
    return first_answer(Stage.VERIFY, Compared(job, Trace([own]), 0))


def times(factor, only=""):
    return lambda name, gradient: tuple(each * factor for each in gradient) if only in name else gradient


def turned(name, gradient):
    return gradient[::-1]


@pytest.mark.parametrize(
    ("options", "rule", "said"),
    [
        (
            {"change": times(2)},
            "gradient-scale",
            "every gradient is exactly 2.00 times the reference, which is the world",
        ),
        ({"change": times(1.02)}, "gradient-scale", "exactly 1.02 times the reference."),
        ({"change": times(0.5, "head")}, "gradient-scale", "the gradients of `head` are exactly 0.50 times"),
        ({"change": turned, "targets": (31, 74)}, "mean-of-means", "the ranks had 31 and 74 target tokens"),
        ({"change": turned}, "gradient-differs", "the gradients differ"),
        ({"lr": 0.05}, "schedule-differs", "the learning rate is 0.05, against 0.1"),
        ({"change": turned, "total": 4.0}, "cannot-verify", "other inputs"),
        ({"change": times(float("nan"))}, "cannot-verify", "NaN"),
    ],
)
def test_a_difference_is_named(options, rule, said):
    (finding,) = findings(**options)
    assert (finding.rule, finding.severity) == (rule, "warning" if rule == "cannot-verify" else "error")
    assert said in finding.summary


@pytest.mark.parametrize(
    "options",
    [{}, {"change": times(1.001)}, {"change": times(1.02), "low_precision": True}, {"targets": (31, 74)}],
)
def test_equal_gradients_and_rounding_are_no_finding(options):
    assert findings(**options) == []
