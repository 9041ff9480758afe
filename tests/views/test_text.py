import pytest

from ftmagic.api.views.note import Note
from ftmagic.api.views.panel import Verdict


@pytest.mark.parametrize("label", ["Loss", "Evaluation margins", "Evaluation field_accuracy"])
def test_a_label_never_runs_into_its_value(label):
    note = Note(Verdict("ok", "Finished", "It is done."), rows=[(label, "100%")])
    assert repr(note).split()[-2:] == [label.split()[-1], "100%"]
