"""What it usually means when a signal ends a process."""

from typing import NamedTuple


class Signal(NamedTuple):
    text: str
    """As `strsignal` names it, which is what torch prints."""
    meaning: str
    hint: str


SIGNALS = {
    "SIGSEGV": Signal(
        "Segmentation fault",
        "Native code used memory that was not its own.",
        "suspect the C extension or ctypes call on that line, and check that it was built for this torch.",
    ),
    "SIGBUS": Signal(
        "Bus error",
        "It read a memory-mapped page with nothing behind it: the mapped file has shrunk, or /dev/shm is full.",
        "replace mapped files (write a new one, then rename it) instead of rewriting them; and check `df /dev/shm`.",
    ),
    "SIGABRT": Signal(
        "Aborted",
        "Native code called abort(), usually after a failed check or an uncaught C++ exception.",
        "read the last lines of the rank's log, where it prints its reason.",
    ),
    "SIGFPE": Signal(
        "Floating point exception",
        "Native code divided an integer by zero.",
        "look for an empty tensor, or a size of 0, among that line's inputs.",
    ),
    "SIGILL": Signal(
        "Illegal instruction",
        "Native code used an instruction that this processor lacks.",
        "install a build of that library for this processor.",
    ),
    "SIGTERM": Signal(
        "Terminated",
        "Something asked it to end. distdebug did not.",
        "look for a watchdog, a scheduler's time limit, or a call to terminate() or os.kill().",
    ),
    "SIGKILL": Signal(
        "Killed",
        "SIGKILL cannot be caught, so it leaves no stack. Its usual sender is the kernel's out-of-memory killer.",
        "use less memory: smaller batches, fewer workers, and no lists that keep every batch's outputs.",
    ),
}
