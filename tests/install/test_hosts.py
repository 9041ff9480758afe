"""The documented install lines, against what the hosts ship. `make test-hosts` runs this.

It needs `python3.12` and `python3.13` on the `PATH`, and a package index.
"""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
KEPT = {"ipykernel", "ipython", "ipywidgets", "numpy", "scikit-learn", "scipy", "torch"}
IMPORTS = """
import matplotlib.pyplot, mlflow, numba, pandas, pyarrow, sklearn.linear_model, torchvision
import ftmagic.runs.worker.flow, ftmagic.ui.form.form
from IPython.core.interactiveshell import InteractiveShell
InteractiveShell.instance().run_cell("%load_ext ftmagic").raise_error()
pyarrow.Table.from_pandas(pandas.DataFrame({"text": ["a"], "number": [1]})).to_pandas()
"""


def shipped_by(host):
    header, _, *lines = (ROOT / "constraints/hosts" / f"{host}.txt").read_text().splitlines()
    return re.search(r"Python (3\.\d+)", header)[1], dict(line.split("==") for line in lines)


def install_line(host, wheel):
    """The manual's, with the wheel in the place of its first argument."""
    page = (ROOT / "docs" / f"{host.partition('-')[0]}.md").read_text()
    return [wheel, *shlex.split(re.search(r"`%pip install ([^`]+)`", page)[1])[1:]]


def environment(python, folder):
    subprocess.run([f"python{python}", "-m", "venv", folder], check=True)
    return folder / "bin/python"


def replaced_by(python, *arguments):
    report = python.with_name("report.json")
    pip(python, "--report", report, *arguments)
    installed = json.loads(report.read_text())["install"]
    return {each["metadata"]["name"].lower().replace("_", "-") for each in installed}


def pip(python, *arguments):
    command = [python, "-m", "pip", "install", "--quiet", "--no-compile", *arguments]
    subprocess.run(command, check=True)


@pytest.fixture(scope="module")
def wheel():
    (built,) = (ROOT / "dist").glob("ftmagic-*.whl")
    return built


@pytest.mark.parametrize("host", ["databricks-19", "colab"])
def test_the_line_resolves_and_keeps_the_hosts_own(host, wheel, tmp_path):
    """pip takes a package for installed by its metadata, so the host's are not downloaded."""
    version, shipped = shipped_by(host)
    python = environment(version, tmp_path / "host")
    for name, release in shipped.items():
        site = tmp_path / f"host/lib/python{version}/site-packages"
        (info := site / f"{name.replace('-', '_')}-{release}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {release}\n")
    replaced = replaced_by(python, "--dry-run", *install_line(host, wheel))
    assert {"ftmagic", "trl"} <= replaced
    assert replaced & (KEPT | {"pandas", "pyarrow", "transformers"}) == set()


def test_the_oldest_runtime_works_after_the_line(wheel, tmp_path):
    version, shipped = shipped_by(host := "databricks-16.4")
    python = environment(version, tmp_path / "host")
    # pandas 1.5 has no wheel for this Python. To the line, too old a pandas is as good as none.
    pins = [f"{name}=={release}" for name, release in shipped.items() if name != "pandas"]
    pip(python, *pins, "pandas<2.2", "pytest")
    subprocess.run([python, "-m", "pip", "uninstall", "--quiet", "--yes", "pandas"], check=True)
    assert replaced_by(python, *install_line(host, wheel)) & KEPT == set()
    subprocess.run([python, "-c", IMPORTS], check=True)
    # This is the one stack with torch 2.6, and with Triton, which finds no GPU here.
    tests = [ROOT / "tests/engine/test_gpu.py", "-k", "users_path", "--simulate", "T4"]
    command = [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-o", "pythonpath=", *tests]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"})
