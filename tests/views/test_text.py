import re

import pytest

from ftmagic.api.views.blocks import Rows, Verdict
from ftmagic.api.views.rendering import Note, View


@pytest.mark.parametrize("label", ["Loss", "Evaluation margins", "Evaluation field_accuracy"])
def test_a_label_never_runs_into_its_value(label):
    note = Note(Verdict("ok", "Finished", "It is done."), rows=[(label, "100%")])
    assert repr(note).split()[-2:] == [label.split()[-1], "100%"]


def test_sentences_beside_one_label_are_lines_in_html_too():
    view = View(Rows([("Left out", ["One.", "Two."])]))
    assert re.search(r"One\.\s*<br>Two\.", view._repr_html_())
