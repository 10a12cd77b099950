"""Run at start-up by every Python under a watched command, because `watch` puts this folder on PYTHONPATH.

So does a launched rank, for the children that it starts before it has a process group.
Either may be any Python, with or without distdebug, so this file needs nothing but the standard library.
"""

import os
import sys


def _install_hooks() -> None:
    meeting_place = os.environ["DISTDEBUG_WATCH"]
    if not os.path.isdir(meeting_place):
        return
    try:
        from distdebug.rank import hooks

        hooks.install(meeting_place)
    except Exception as error:
        # Most such programs are no ranks, so the job mentions this only if it misses one.
        with open(os.path.join(meeting_place, "problems"), "a") as file:
            file.write(f"{sys.executable} cannot import distdebug ({type(error).__name__}: {error}).\n")


def _stop_ranks_of_a_launched_script() -> None:
    if events := os.environ.get("DISTDEBUG_STARTED_BY"):
        try:
            from distdebug.rank import own_ranks
        except Exception:
            return
        own_ranks.stop_at_init(events)


def _run_users_sitecustomize() -> None:
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
try:
    _run_users_sitecustomize()  # first, since it may be what makes distdebug importable
finally:
    if "DISTDEBUG_WATCH" in os.environ:
        _install_hooks()
    else:
        _stop_ranks_of_a_launched_script()
