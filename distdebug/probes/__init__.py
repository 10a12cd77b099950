"""Observers inside a rank. They record what the job does, and hold all use of torch's private API.

`base.py` defines a probe, and `suite.py` finds and installs every probe in the folders here.
"""
