"""Stands in for `python -u -m ftmagic.runs.worker.rank`, and lets accelerate shard over CPUs.

torch's FSDP2 and DeepSpeed run on them over gloo. accelerate only never chooses either there.
"""

import runpy
import sys
from importlib import import_module
from importlib.util import find_spec

from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType

from ftmagic.preflight.checks import CHECKS


def choosing(self, *args, usual=AcceleratorState.__init__, fsdp_plugin=None, **options):
    usual(self, *args, fsdp_plugin=fsdp_plugin, **options)
    if fsdp_plugin:
        self.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        self.fsdp_plugin = fsdp_plugin
    if plugin := options.get("deepspeed_plugin"):
        self.distributed_type = PartialState().distributed_type = DistributedType.DEEPSPEED
        plugin.set_mixed_precision("no")
        plugin.select(_from_accelerator_state=True)
        self.deepspeed_plugins = plugin


def joining(self, *args, usual=PartialState.__init__, **options):
    usual(self, *args, **options)
    if find_spec("deepspeed"):
        import_module("deepspeed.comm").init_distributed("gloo", auto_mpi_discovery=False)


AcceleratorState.__init__, PartialState.__init__ = choosing, joining
CHECKS[:] = [each for each in CHECKS if each.id != "strategy-unusable"]
sys.argv = sys.argv[sys.argv.index("ftmagic.runs.worker.rank") :]
runpy.run_module(sys.argv[0], run_name="__main__")
