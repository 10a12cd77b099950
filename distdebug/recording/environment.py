"""What a recording may say of the environment: a few variables by allowlist, and how to recognise the secrets."""

import os
import platform
import re
from collections.abc import Iterator, Mapping
from hashlib import blake2b

import psutil

from distdebug.recording import events as ev
from distdebug.text.words import printable, size

SECRET_NAME = re.compile(
    r"(?i)token(?!iz|s\b|s_)|secret|passw|passphrase|credential|api_?key|cookie|(^|_)(key|pass|auth|pat|dsn)($|_)"
)
HEAD = 12
STORE_PORT = "PET_MASTER_PORT"
"""torchrun's variable for `--master-port`. In the option `env`, it chooses the port of the job's store."""
_ALLOWED = re.compile(
    r"(NCCL|GLOO|TORCH|TORCHDYNAMO|PYTORCH|CUDA|CUBLAS|OMP|MKL|FSDP|ACCELERATE)_\w+|"
    r"PYTHONHASHSEED|TOKENIZERS_PARALLELISM|ENABLE_NCCL_BASE_COLLECTIVES|USE_HUB_KERNELS"
)
_FLAG = re.compile(r"(?i)-?\d{1,6}(\.\d+)?|true|false|yes|no|on|off|")
# Their values are often the name of the project, which the code has to keep.
_NAMES_OF_THINGS = re.compile(r"CONDA_|VIRTUAL_ENV|PYENV_|XDG_|TERM|LANG|LC_|JPY_|MPL|SLURM_JOB_NAME|USER|LOGNAME")
_OPAQUE = re.compile(r"(?![/~.])(?:(?=.*\d)(?=.*[A-Za-z])\S{12,}|[\w+=-]{20,})")
_SHORTEST = 6
_SHORT_PASSWORD = re.compile(r"(?i)pass(w(or)?d|phrase)=(?!(true|false|yes|off|none|null)$).{3}")


def configured(options: Mapping[str, str | int | float | None], given: Mapping[str, str]) -> ev.Configured:
    """Describe a job's options and environment. `given` are the variables that it adds to this process's."""
    given = {name: value for name, value in given.items() if name != STORE_PORT}  # a repro takes any free port
    env = {**os.environ, **given}
    allowed = {
        printable(name): printable(value)
        for name, value in env.items()
        if (_ALLOWED.fullmatch(name) or (name in given and _FLAG.fullmatch(value))) and not SECRET_NAME.search(name)
    }
    machine = {
        "Python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "CPU": f"{os.cpu_count()} cores, {size(psutil.virtual_memory().total)}",
    }
    salt, chosen = os.urandom(8).hex(), {name: value for name, value in options.items() if value is not None}
    secrets = tuple(secrets_in({name: value for name, value in env.items() if name not in allowed}, salt))
    return ev.Configured(chosen, allowed, tuple(map(printable, given)), machine, salt, secrets)


def secrets_in(env: Mapping[str, str], salt: str) -> Iterator[ev.Secret]:
    """Yield the variables that have a secret's name, or a value that looks like a secret."""
    for name, value in env.items():
        opaque = _OPAQUE.fullmatch(value) and not _NAMES_OF_THINGS.match(name) and not _ALLOWED.fullmatch(name)
        is_named = SECRET_NAME.search(name) and (len(value) >= _SHORTEST or _SHORT_PASSWORD.search(f"{name}={value}"))
        if (is_named or opaque) and printable(value) == value:
            yield fingerprint(name, value, salt)


def fingerprint(name: str, value: str, salt: str) -> ev.Secret:
    return ev.Secret(printable(name), value[:2], len(value), hashed(value[:HEAD], salt), hashed(value, salt))


def hashed(text: str, salt: str) -> str:
    return blake2b((salt + text).encode(errors="replace"), digest_size=8).hexdigest()
