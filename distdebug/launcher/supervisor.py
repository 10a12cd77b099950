"""The parent of a watched command. It is run as a script, and ends every process under it when the job closes.

It adopts orphans, so a process that makes its own session or outlives its parent stays a descendant. It watches a pipe
from the job, so all this also happens when the kernel is killed.

It reports in lines: the command's process id, then `PID CODE` for each child that exits, and an empty line once
no process is left.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import TextIO

_PR_SET_CHILD_SUBREAPER = 36
_CANNOT_EXECUTE = 126  # as in a shell
_TRACKER_GRACE = 0.5
_GIVE_UP_AFTER = 5.0


def supervise(lifeline: int, reports: TextIO, words: list[str]) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # if it were ignored, the command would inherit that
    try:
        command = subprocess.Popen(words, start_new_session=True)
    except OSError as error:
        print(f"Cannot run {words[0]}: {error.strerror}.", file=sys.stderr)
        print(0, f"0 {_CANNOT_EXECUTE}", "", sep="\n", file=reports)
        return
    print(command.pid, file=reports)
    threading.Thread(target=_reap, args=(reports,), daemon=True).start()
    os.read(lifeline, 1)
    _kill_descendants()


def _reap(reports: TextIO) -> None:
    with suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            with suppress(OSError):  # the job may be gone
                print(pid, os.waitstatus_to_exitcode(status), file=reports)
    with suppress(OSError):
        print(file=reports)


def _kill_descendants() -> None:
    import psutil  # here, so that the command does not wait for it

    began = time.monotonic()
    while (left := psutil.Process().children(recursive=True)) and time.monotonic() - began < _GIVE_UP_AFTER:
        for process in left:
            with suppress(psutil.Error):
                # multiprocessing's tracker removes the semaphores of the others, and then ends by itself.
                is_tracker = "multiprocessing.resource_tracker" in " ".join(process.cmdline())
                if not is_tracker or time.monotonic() - began > _TRACKER_GRACE:
                    process.kill()
        time.sleep(0.005)


if __name__ == "__main__":
    lifeline, reports, psutil_home, *words = sys.argv[1:]
    sys.path.append(psutil_home)
    supervise(int(lifeline), open(int(reports), "w", buffering=1), words)  # noqa: SIM115
    os._exit(0)
