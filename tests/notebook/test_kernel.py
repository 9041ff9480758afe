import sys
from pathlib import Path

import pytest
from nbclient.exceptions import CellExecutionError

from tests.support.kernels import execute, shown
from tests.support.tiny import colour_rows

HEAVY = "import sys; print(sorted({'torch', 'transformers', 'trl'} & sys.modules.keys()))"


@pytest.fixture
def cell(tiny_model):
    return f"%%finetune\nmodel: {tiny_model}\ndata: $rows\nmax_steps: 3\n"


def test_the_kernel_trains_without_torch_and_is_left_as_found(cell):
    notebook = execute(
        [
            "import os, sys\nbefore = dict(os.environ), set(sys.modules)",
            "%load_ext ftmagic\n%reload_ext ftmagic\nprint(*set(sys.modules) - before[1])",
            f"rows = {colour_rows()}",
            cell,
            HEAVY,
            "print(dict(os.environ) == before[0], run.status)",
        ]
    )
    _, loading, _, training, heavy, after = notebook.cells
    loaded = {name.partition(".")[0] for name in shown(loading).split()}
    assert loaded - sys.stdlib_module_names - {"IPython"} == {"ftmagic"}
    # No one watches nbclient, so progress is plain lines, and the panel and the result come once.
    assert [output.output_type for output in training.outputs].count("display_data") == 2
    assert training.outputs[0].text.startswith("CHECKING")
    assert ">Ready<" in shown(training, "text/html")
    assert "FINISHED" in shown(training)
    assert (shown(heavy), shown(after)) == ("[]\n", "True finished\n")


def test_an_expected_failure_stops_run_all_without_a_traceback(cell):
    cells = ["%load_ext ftmagic\nrows = [{'a': 1}]", cell, "open('reached', 'w')"]
    with pytest.raises(CellExecutionError, match="not clear what to learn") as caught:
        execute(cells)
    assert "Traceback" not in str(caught.value)
    assert not Path("reached").exists()
