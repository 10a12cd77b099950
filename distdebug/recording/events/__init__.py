"""Everything a recording can say. Each event is one line of JSON; docs/recording.md describes the files.

These classes are the file format. New events, and new fields with defaults, are safe. Any other change needs a new
format number and a step in `migrations`.
"""

# ruff: noqa: F403
from distdebug.recording.events.checks import *
from distdebug.recording.events.collectives import *
from distdebug.recording.events.fingerprints import *
from distdebug.recording.events.launcher import *
from distdebug.recording.events.models import *
from distdebug.recording.events.process import *
from distdebug.recording.events.provenance import *
from distdebug.recording.events.summaries import *
from distdebug.recording.events.training import *
from distdebug.recording.events.values import *
