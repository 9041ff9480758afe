import pytest

from ftmagic.api.views.blocks import Verdict
from ftmagic.api.views.rendering import Note


@pytest.mark.parametrize("label", ["Loss", "Evaluation margins", "Evaluation field_accuracy"])
def test_a_label_never_runs_into_its_value(label):
    note = Note(Verdict("ok", "Finished", "It is done."), rows=[(label, "100%")])
    assert repr(note).split()[-2:] == [label.split()[-1], "100%"]
