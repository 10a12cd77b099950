"""Tells whether IPython's autoreload is on, in the notebook or in a rank."""

import sys


def autoreloads() -> bool:
    """Whether this process is under `%autoreload 2`."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    magics = shell and shell.magics_manager.registry.get("AutoreloadMagics")
    reloader = getattr(magics, "_reloader", None)
    return bool(reloader and reloader.enabled and reloader.check_all)
