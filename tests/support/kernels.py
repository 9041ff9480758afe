"""Real kernels and real workers."""

import json
import socket
import time
from pathlib import Path


def execute(notebook, allow_errors=False):
    """Run a notebook, or a list of cells, in a kernel of this interpreter."""
    import nbclient  # here, since the GPU's tests use this module on hosts that have no Jupyter
    import nbformat

    if isinstance(notebook, list):
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, notebook)))
    client = nbclient.NotebookClient(
        notebook,
        timeout=240,
        kernel_name="python3",
        allow_errors=allow_errors,
        coalesce_streams=True,
    )
    return client.execute()


def shown(cell, kind="text/plain"):
    return "\n".join(out.get("text") or out.get("data", {}).get(kind, "") for out in cell.outputs)


def launcher_variables(world_size):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return {
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": str(world_size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }


def write_recipe(model, rows, extra=""):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("recipe.yaml").write_text(f"model: {model}\ndata: rows.jsonl\nprecision: fp32\n{extra}")
    return "recipe.yaml"


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


def events_hold(text):
    return any(text in path.read_text() for path in Path().glob("ftmagic-runs/**/events/*.json"))
