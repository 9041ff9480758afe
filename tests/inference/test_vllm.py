"""`predict` in vLLM. Its CPU build serves too, from any environment on the `PATH`."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

import ftmagic
from tests.support.tiny import make_model, things

pytestmark = pytest.mark.usefixtures("in_process")

LEARNS = {"precision": "fp32", "learning_rate": 3e-3, "max_steps": 90, "metrics": "none"}


def test_a_large_table_on_a_gpu_goes_to_vllm_and_is_answered_if_that_fails(
    recipe, monkeypatch, capsys
):
    run, rows = ftmagic.train(recipe(data=things(40, 0), metrics="none")), things(4, 1)
    program, module = Path("vllm").absolute(), "ftmagic.export.vllm"
    program.write_text(
        '#!/bin/sh\n(ls "$2"; echo "$@") >> served\necho no such architecture\nexit 1\n'
    )
    program.chmod(0o755)
    monkeypatch.setattr(f"{module}._program", lambda: program)
    monkeypatch.setattr(f"{module}._ROWS_WORTH_ITS_START", 4)
    expected = run.predict(rows)
    gpu = SimpleNamespace(kind="cuda", free_bytes=1, total_bytes=2, capability=(7, 5))
    monkeypatch.setattr(f"{module}.find_device", lambda: gpu)
    run.predict(rows[:3])
    run.predict(rows, engine="transformers")
    assert not Path("served").exists()
    pd.testing.assert_frame_equal(run.predict(rows), expected)
    assert "model.safetensors" in Path("served").read_text()
    assert "--dtype" not in Path("served").read_text()
    monkeypatch.setattr(f"{module}.saved_precision", lambda facts: "bf16")
    run.predict(rows)
    assert "--dtype=float32" in Path("served").read_text()
    assert "vLLM failed: no such architecture" in " ".join(capsys.readouterr().err.split())
    for engine, words in [("vllm", "no such architecture"), ("tgi", "Choose `auto`")]:
        with pytest.raises(ftmagic.FtmagicError, match=words):
            run.predict(rows, engine=engine)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("vllm"), reason="needs vLLM")
@pytest.mark.parametrize("form", ["labels", "json", "free"])
def test_it_answers_as_ftmagics_own_decoder(recipe, tmp_path, form):
    model = make_model(tmp_path / "base", head_dim=32)  # the narrowest that its kernels take
    run = ftmagic.train(recipe(model=model, data=things(80, 0), **LEARNS))
    rows = [*things(12, 1), {"prompt": "sky " * 300}, {"prompt": "what?"}]
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "type": "object"}
    options = {
        "labels": {},
        "json": {"schema": schema | {"additionalProperties": False}},
        "free": {"constrain": False},
    }[form]
    ours, theirs = (run.predict(rows, engine=each, **options) for each in ("transformers", "vllm"))
    assert theirs.prediction.isna().tolist() == [False] * 12 + [True, False]
    if form == "json":
        assert [{"ok": ok} for ok in theirs.ok[:12]] == [*map(json.loads, theirs.prediction[:12])]
    else:
        pd.testing.assert_frame_equal(theirs, ours, atol=0.02)
