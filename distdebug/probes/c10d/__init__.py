"""Probes for torch.distributed itself: groups, collectives and waits, whatever the backend."""
