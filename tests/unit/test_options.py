"""Every way of starting a job takes its options from one declaration."""

import inspect
import subprocess
import sys

import pytest

import distdebug
from distdebug.cli.run import run
from distdebug.options import OPTIONS, Options


@pytest.mark.parametrize("name", ["launch", "start"])
def test_the_options_are_keywords_in_the_signature_and_the_help(name):
    function = getattr(distdebug, name)
    keywords = list(inspect.signature(function).parameters.values())[-len(OPTIONS) :]
    assert [(each.name, each.kind, each.default) for each in keywords] == [
        (option, inspect.Parameter.KEYWORD_ONLY, None) for option in OPTIONS
    ]
    assert all(f"{option}: " in function.__doc__ for option in OPTIONS)
    with pytest.raises(TypeError, match=rf"{name}\(\) got an unexpected keyword argument 'hang_timout'"):
        function(2, hang_timout=1)


def test_none_gives_the_default_and_values_are_converted():
    assert Options.of(2, **dict.fromkeys(OPTIONS)) == Options(2)
    options = Options.of(2, simulate_gpus=2, simulate_gpu_memory="1KiB", pause_on="fsdp", env={"SEED": 1})
    assert (options.simulate_gpu_memory, options.pause_on, dict(options.env)) == (1024, {"fsdp"}, {"SEED": "1"})


def test_the_recording_limit_is_a_size_or_unlimited():
    limits = [Options.of(2, recording_limit=it).bytes_for_each_rank for it in (None, "1GB", 2_000_000, "unlimited")]
    assert limits == [64e6, 1e9, 2e6, float("inf")] and Options(4096).bytes_for_each_rank == 16e6
    for bad in (256, "lots", True):
        with pytest.raises(distdebug.UsageError, match="from 1MB up"):
            Options.of(2, recording_limit=bad)


def test_run_has_the_flags_that_apply_to_a_script():
    documented = {
        "backend",
        "out",
        "hang_timeout",
        "start_method",
        "simulate_gpus",
        "simulate_gpu_memory",
        "silent_checks",
        "libraries",
        "recording_limit",
    }
    assert {parameter.name for parameter in run.params} & set(OPTIONS) == documented


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import distdebug.options", {"torch", "psutil", "distdebug.launcher", "distdebug.recording"}),
        ("from distdebug import launch", {"torch", "numpy", "matplotlib", "anywidget", "ipywidgets", "IPython"}),
    ],
)
def test_imports_stay_light(code, unwanted):
    loaded = subprocess.check_output([sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True)
    assert not unwanted & set(loaded.split())
