"""Probes for where tensors are, and for the errors that come from a wrong device or a full one."""
