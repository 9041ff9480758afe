"""The one protocol between the kernel and its helper processes."""

import os
import sys
from contextlib import closing

import pytest

from ftmagic import DataError
from ftmagic.host.helper import Helper, HelperDied

SERVED = """
import os
from ftmagic import DataError

def replies(count, then=None):
    os.write(1, b"a library's own output\\n")
    yield from range(count)
    if then == "refuse":
        raise DataError(f"No {os.environ['MY_TOKEN']}.", "Mend it.", id="columns")
    if then == "die":
        os._exit(3)
"""


@pytest.fixture
def helper(tmp_path):
    (tmp_path / "served.py").write_text(SERVED)
    environ = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]),
        "MY_TOKEN": "a-long-secret",
    }
    with closing(Helper("served", environ)) as started:
        yield started


def test_it_answers_again_after_a_refusal_which_keeps_its_kind(helper):
    with pytest.raises(DataError, match=r"No \*\*\*\. Mend it") as caught:
        list(helper.ask(count=1, then="refuse"))
    assert caught.value.findings[0].id == "columns"
    assert list(helper.ask(count=3)) == [0, 1, 2]


def test_a_death_is_told_with_the_last_output(helper):
    with pytest.raises(HelperDied, match=r"code 3\.\na library's own output"):
        list(helper.ask(count=5000, then="die"))
