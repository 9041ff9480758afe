"""The notebooks, with a tiny model in place of theirs. nbval alone would miss a `UsageError`."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

from ftmagic.records.ladder import ENGLISH_EMBEDDER
from tests.support.encoders import make_encoder
from tests.support.kernels import execute, shown
from tests.support.seeing import make_seeing
from tests.support.tiny import make_model

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
EXPECTED = {
    "quickstart": ["PLANNED", "FINISHED", "TF-IDF", "3 of 4 rows", "a bare question gets"],
    "use_the_form": ["data: $tickets", "FINISHED", "learning_rate: 0.001"],
    "use_your_data": ["columns: {prompt: Customer wrote", "⟦billing", "['eval-rows-in-training']"],
    "guard_own_code": ["ready only once", "[gc-reentrant-ddp]", "TrainOutput(global_step=4"],
    "train_in_background": ["In the background", "differ in 1 setting", "bold FINISHED"],
    "learn_from_pairs": ["first loss 0.693 = ln 2", "the start", "Margin"],
    "learn_from_rewards": ["is_brief", "FINISHED", "Worst"],
    "start_without_labels": [
        "What the teacher answered",
        "agreement with the teacher",
        "took the teacher",
    ],
    "read_images": ["88 images", "FINISHED", "field_accuracy"],
    "call_tools": ["right_arguments", "FINISHED"],
    "extract_json": ["field_accuracy", "JSON that fits the schema"],
    "table_to_endpoint": ["FINISHED", "models:/ticket_router/1"],
    "teach_documents": ["3 files", "FINISHED", "Tell me about returns."],
    "run_on_colab": ["Colab", "FINISHED", "drive/MyDrive/ftmagic-runs/router", "flushed"],
}
GUIDES = re.findall(r"notebooks/(\w+)\.ipynb", (NOTEBOOKS.parent / "README.md").read_text("utf-8"))
WITH_MLFLOW = ("train_in_background", "table_to_endpoint")
NAMES = [
    pytest.param(path.stem, marks=[pytest.mark.full_stack] * (path.stem in WITH_MLFLOW))
    for path in sorted(NOTEBOOKS.glob("*.ipynb"))
]
COLAB = """\
import os
class drive:
    def mount(path): os.makedirs(f"{path}/MyDrive")
    def flush_and_unmount(): print("flushed")
"""


@pytest.fixture
def notebook(name, warm, hub, lent, tiny_model, monkeypatch):
    if name == "call_tools":  # the list of tools is longer than the usual tiny model reads
        tiny_model = make_model(Path("longer").absolute(), max_position_embeddings=1024)
    hub.add("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_model)
    if name == "start_without_labels":
        teacher = make_model(Path("teacher").absolute(), max_position_embeddings=1024)
        lent("HuggingFaceTB/SmolLM2-1.7B-Instruct", teacher)
        lent(ENGLISH_EMBEDDER, make_encoder(Path("encoder").absolute()))
    if "images" in name:
        hub.add(
            "HuggingFaceTB/SmolVLM-256M-Instruct", make_seeing("idefics3", Path("smol").absolute())
        )
    warm.for_kernels()
    if name == "run_on_colab":
        monkeypatch.setenv("COLAB_RELEASE_TAG", "simulated")
        Path("google").mkdir()
        Path("google/colab.py").write_text(COLAB)
    return Path(shutil.copy(NOTEBOOKS / f"{name}.ipynb", "."))


@pytest.mark.parametrize("name", NAMES)
def test_under_nbclient(name, notebook):
    cells = [c for c in execute(nbformat.read(notebook, 4)).cells if c.cell_type == "code"]
    errors = [out.evalue for cell in cells for out in cell.outputs if out.output_type == "error"]
    said = " ".join(" ".join([*map(shown, cells), *errors]).split())
    assert [words for words in EXPECTED[name] if words not in said] == []


@pytest.mark.slow
@pytest.mark.full_stack
@pytest.mark.parametrize("name", [*EXPECTED])
def test_under_nbval(name, notebook):
    if os.environ.get("CI") and name not in GUIDES:
        pytest.skip("CI has time to run it under nbclient alone")
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    options = ["-p", "nbval.plugin", "--nbval-lax", "--nbval-cell-timeout=240", notebook.name]
    result = subprocess.run([sys.executable, "-m", "pytest", *options], capture_output=True)
    assert result.returncode == 0, result.stdout.decode()
