"""Explains a step in which two runs part. Each function in this package looks for one cause."""

from distdebug.diagnose.findings import Finding
from distdebug.diffing.causes import forwards, updates, weights
from distdebug.diffing.parting import Parting


def explain(parting: Parting) -> list[Finding]:
    """Return a finding for each thing that differs by itself, and not as a result of another. Empty for rounding."""
    forward, rates, optimizer = forwards.explain(parting), updates.rates(parting), updates.optimizer(parting)
    if (optimizer and updates.is_rate_in_lost_state(parting)) or (forward and updates.is_rate_after_skips(parting)):
        rates = None
    if not parting.is_exact:
        return _found(forward, rates, optimizer) or _found(updates.jump(parting))
    if parting.is_late:  # the weights differ by now, whatever the cause was
        return _found(forward, rates, optimizer) or _found(weights.trained(parting))
    state = weights.trained(parting) or weights.frozen(parting) or (None if forward else weights.buffers(parting))
    held = updates.held(parting)
    gradients = None if state or forward or held else updates.gradients(parting)
    return _found(state, forward, rates, held or optimizer, gradients) or _found(updates.result(parting))


def _found(*findings: Finding | None) -> list[Finding]:
    return list(filter(None, findings))
