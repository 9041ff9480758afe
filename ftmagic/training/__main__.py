"""`python -m ftmagic.training ATTEMPT SCRATCH` is the worker process."""

import os
import sys
from pathlib import Path

from ftmagic.host.variables import launcher_variables
from ftmagic.records.folder import Attempt

# The launcher has done this, but a host's `sitecustomize` has run since.
for name in launcher_variables(os.environ):
    del os.environ[name]

from ftmagic.training.worker import work  # noqa: E402

work(Attempt(Path(sys.argv[1])), Path(sys.argv[2]))
