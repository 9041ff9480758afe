"""The founding case, in real kernels."""

import re
from pathlib import Path

import pytest

from tests.support.kernels import execute, launcher_variables, shown

ROOT = Path(__file__).parents[2]
ONLY_ONCE = "Expected to mark a variable ready only once"

HOST = f"""
import os, sys, mlflow
sys.path.insert(0, {str(ROOT)!r})
from tests.support.own import REENTRANT, Trainer, base_model, patch_like_databricks, sft_trainer
from tests.support.own import with_lora
from mlflow.utils.autologging_utils import AUTOLOGGING_INTEGRATIONS
calls = []
Trainer.train = patch_like_databricks(calls)
mlflow.autolog()
def state():
    paused = mlflow.utils.autologging_utils._AUTOLOGGING_GLOBALLY_DISABLED
    return dict(os.environ), repr(AUTOLOGGING_INTEGRATIONS), paused, id(Trainer.train)
%load_ext ftmagic
"""
BUILD = "trainer = sft_trainer(model, with_lora(base_model(model, four_bit=True)), **REENTRANT)\n"
GUARDED = "%%finetune --python\n"
AFTER = "print(state() == before, calls, list(mlflow.search_runs().status), mlflow.active_run())"


def raised(cell):
    return "".join(out.evalue for out in cell.outputs if out.output_type == "error")


@pytest.mark.full_stack
@pytest.mark.slow
def test_on_a_simulated_databricks_host(tiny_model, monkeypatch, tmp_path):
    host = {"DATABRICKS_RUNTIME_VERSION": "17.3", **launcher_variables(world_size=1)}
    host["MLFLOW_TRACKING_URI"] = f"sqlite:///{tmp_path}/mlflow.db"
    for name, value in host.items():
        monkeypatch.setenv(name, value)
    cells = {
        "host": f"model = {str(tiny_model)!r}{HOST}",
        "build": BUILD,
        "stock": "trainer.train()",
        "explain": "before = state()\n%finetune explain",
        "rerun": GUARDED + "trainer.train()",
        "after rerun": AFTER,
        "whole script": GUARDED + BUILD + "trainer.train()",
        "after script": AFTER,
        "on": "%finetune guard on",
        "under it": BUILD + "trainer.train()",
        "off": "%finetune guard off",
        "after off": AFTER,
        "stock again": BUILD + "trainer.train()",
    }
    ran = dict(zip(cells, execute(list(cells.values()), allow_errors=True).cells, strict=True))
    failed = {name: raised(cell) for name, cell in ran.items() if raised(cell)}
    assert list(failed) == ["stock", "stock again"], failed
    assert all(ONLY_ONCE in message for message in failed.values())
    assert "[gc-reentrant-ddp]" in shown(ran["explain"])
    for name in ("rerun", "whole script", "under it"):
        said = " ".join(shown(ran[name]).split())
        assert said.index("READY") < said.index("TrainOutput(global_step=3")
        for words in ("`LOCAL_RANK`", "Suspended MLflow autologging", "dbruntime.huggingface_"):
            assert words in said
    for name in ("after rerun", "after script", "after off"):
        # Only the unguarded attempt went through the wrapper, or reached MLflow.
        assert shown(ran[name]) == "True [False] ['FAILED'] None\n"


@pytest.mark.slow
def test_the_line_on_top_of_a_script_that_has_yet_to_import(tiny_model, monkeypatch):
    for name, value in launcher_variables(world_size=2).items():
        monkeypatch.setenv(name, value)
    script = (
        f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
        "print('imported early:', 'huggingface_hub' in sys.modules or 'torch' in sys.modules)\n"
        "from tests.support.own import sft_trainer\n"
        f"sft_trainer({str(tiny_model)!r}).train()"
    )
    cells = [
        "import os\nbefore = dict(os.environ)\n%load_ext ftmagic",
        f"%%finetune report --python\n{script}",
        "print(dict(os.environ) == before, report.settings['distribution'].observed)",
        GUARDED + "\n!echo shell escapes work\n1 / 0",
        "import gc, torch, weakref\ndef fail(model):\n    global held\n"
        "    held = weakref.ref(model)\n    1 / 0\nfail(torch.nn.Linear(9, 9))",
        "gc.collect()\nprint(held() is None)\n%finetune free\nprint(held() is None)",
    ]
    _, training, after, failing, _, freed = execute(cells, allow_errors=True).cells
    assert shown(freed).split() == ["False", "True"]
    assert "imported early: False" in shown(training)
    assert shown(after) == "True one process\n"
    assert "shell escapes work" in shown(failing)
    assert "----> 4" in re.sub(r"\x1b\[[\d;]*m", "", "".join(failing.outputs[-1].traceback))
