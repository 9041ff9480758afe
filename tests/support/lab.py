"""Real JupyterLab on loopback, in headless Chromium."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import nbformat
from nbformat.sign import NotebookNotary
from playwright.sync_api import expect, sync_playwright

from tests.support.kernels import wait_until

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")

_SETTINGS = {
    "@jupyterlab/notebook-extension:tracker": {"windowingMode": "none"},
    "@jupyterlab/apputils-extension:notification": {"fetchNews": "false"},
    "@jupyterlab/statusbar-extension:plugin": {"visible": False},
}
_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]

expect.set_options(timeout=90_000)


class Lab:
    def __init__(self, page, address, home):
        self.page, self._address, self._home = page, address, home
        self.errors = []
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.set_default_timeout(120_000)

    def open(self, cells=None, name="notebook.ipynb"):
        """A new notebook of these cells, or without any the one that is there."""
        if cells is not None:
            notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
            notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
            nbformat.write(notebook, name)
            NotebookNotary(data_dir=self._home).sign(notebook)  # as one that the user wrote is
        self.page.goto(self._address.format(path=f"lab/tree/{name}") + "&reset")
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status "
            "== 'idle'"
        )
        self.page.evaluate("jupyterapp.shell.collapseLeft()")

    def command(self, name, **arguments):
        script = "async ([name, args]) => void await jupyterapp.commands.execute(name, args)"
        self.page.evaluate(script, [name, arguments])

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index)

    def output(self, index):
        return self.cell(index).locator(".jp-OutputArea").first

    def source(self, index):
        script = "i => jupyterapp.shell.currentWidget.model.cells.get(i)?.sharedModel.source"
        return self.page.evaluate(script, index)

    def tab_to(self, control):
        """By the Tab key alone, forwards or backwards."""
        expect(control).to_be_enabled()
        way = """e => e == document.activeElement ? ""
            : e.compareDocumentPosition(document.activeElement) & Node.DOCUMENT_POSITION_PRECEDING
            ? "Tab" : "Shift+Tab" """
        for _ in range(60):
            if not (key := control.evaluate(way)):
                return self.page.keyboard
            self.page.keyboard.press(key)
        raise AssertionError(f"Tab does not reach {control}")

    def run(self, index):
        """Until the cell has ended."""
        self.page.evaluate("i => jupyterapp.shell.currentWidget.content.activeCellIndex = i", index)
        self.command("notebook:run-cell")


@contextmanager
def jupyter_lab(width=1400, height=1600, scale=1):
    """It serves the working directory."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    token = secrets.token_hex(16)
    options = {
        "ServerApp.ip": "127.0.0.1",
        "ServerApp.port": port,
        "ServerApp.port_retries": 0,
        "ServerApp.allow_root": True,
        "LabApp.expose_app_in_browser": True,
        "LabApp.extension_manager": "readonly",
        "LabApp.check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
    }
    command = [sys.executable, "-m", "jupyterlab", "--no-browser"]
    with tempfile.TemporaryDirectory() as home, Path(home, "log").open("w") as log:
        for plugin, values in _SETTINGS.items():
            path = Path(
                home, "lab/user-settings", plugin.replace(":", "/") + ".jupyterlab-settings"
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(values))
        homes = dict.fromkeys(("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR"), home)
        server = subprocess.Popen(
            [*command, *(f"--{name}={value}" for name, value in options.items())],
            env=os.environ | homes | {"JUPYTER_TOKEN": token},
            stdout=log,
            stderr=log,
        )
        try:
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS)
                size = {"width": width, "height": height}
                page = browser.new_page(viewport=size, device_scale_factor=scale)
                wait_until(lambda: server.poll() or "is running at" in Path(log.name).read_text())
                assert server.poll() is None, Path(log.name).read_text()
                yield Lab(page, f"http://127.0.0.1:{port}/{{path}}?token={token}", home)
        finally:
            server.terminate()
            server.wait()
