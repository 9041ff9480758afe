import gc

import pytest

from ftmagic.host.survey import survey_host

SET_UP = """
import torch, weakref
refs = []
def make():
    model = torch.nn.Linear(512, 512, bias=False)
    refs.append(weakref.ref(model))
    return model
def fail():
    model = make()
    try:
        1 / 0
    except ZeroDivisionError:
        raise ValueError("of the user's")
"""


def run(shell, cell):
    return shell.run_cell(cell, store_history=True).result


def alive(shell):
    gc.collect()
    return [ref() is not None for ref in shell.user_ns["refs"]]


@pytest.mark.parametrize("cell", ["fail()", "make()", "[{'inside': make()}]"])
def test_what_history_holds_is_released(shell, cell):
    for each in (SET_UP, "'a small output'", cell, "x = 1"):
        run(shell, each)
    assert (alive(shell), survey_host().pinned_bytes) == ([True], 2**20)
    assert "which alone held 1 MiB" in repr(run(shell, "%finetune free"))
    assert (alive(shell), survey_host().pinned_bytes) == ([False], 0)
    assert "a small output" in shell.user_ns["Out"].values()
    run(shell, "'outputs are still kept'")
    assert shell.user_ns["_"] == "outputs are still kept"


def test_variables_are_named_and_none_is_deleted(shell):
    run(shell, SET_UP)
    run(shell, "model = make(); owner = {'of': [model]}; _ = make(); _7 = make(); text = 'a'")
    run(shell, "model")
    before = set(shell.user_ns)
    said = repr(run(shell, "%finetune free"))
    assert "`model` and `owner`: 1 MiB on cpu" in said
    assert "`text`" not in said
    assert alive(shell) == [True] * 3
    assert before - set(shell.user_ns) <= {"_3"}
