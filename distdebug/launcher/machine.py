"""What this machine has, apart from its GPUs."""

import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def torch_can_simulate() -> bool:
    """Read from torch's source, because importing it takes seconds."""
    spec = find_spec("torch")
    overrides = Path(spec.origin).with_name("overrides.py") if spec and spec.origin else None
    return overrides is not None and b"def redispatch_function" in overrides.read_bytes()


def oom_kills() -> int | None:
    """How many processes the kernel has killed for memory, in this container or else on this machine."""
    for path in (_CGROUP / "memory.events", Path("/proc/vmstat")):
        with suppress(OSError):
            if match := re.search(r"^oom_kill (\d+)", path.read_text(), re.MULTILINE):
                return int(match[1])
    return None


def available_memory() -> int:
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no container, or no limit
        limit, used = (int((_CGROUP / name).read_text()) for name in ("memory.max", "memory.current"))
        return max(min(available, limit - used), 0)
    return available
