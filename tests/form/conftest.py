import pandas as pd
import pytest

from ftmagic.records.data import FirstRows
from ftmagic.ui.form.row_preview import PREVIEWER
from tests.support.tiny import colour_rows


@pytest.fixture
def variables(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    table = pd.DataFrame(colour_rows()).set_axis(["asked", "said"], axis=1)
    return {"known": pd.DataFrame(colour_rows()), "number": 3, "table": table}


@pytest.fixture
def no_tokens(monkeypatch):
    monkeypatch.setattr(PREVIEWER, "previews", lambda recipe: FirstRows())
