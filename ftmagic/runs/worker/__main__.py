"""`python -m ftmagic.runs.worker ATTEMPT` is the worker process."""

import gc
import os
import signal
import sys
from pathlib import Path

from ftmagic.host.variables import launcher_variables
from ftmagic.records.folder import Attempt
from ftmagic.runs.worker.job import Job

# The launcher has done this, but a host's `sitecustomize` has run since.
for name in launcher_variables(os.environ):
    del os.environ[name]

job = Job(Attempt(Path(sys.argv[1])))
job.set_allocator()
signal.signal(signal.SIGTERM, lambda *_: setattr(job, "terminated", True))

# Imports and the trainer both collect often, and would go through every imported object each time.
gc.disable()
from ftmagic.runs.worker.flow import work  # noqa: E402

gc.freeze()
gc.enable()
work(job)
