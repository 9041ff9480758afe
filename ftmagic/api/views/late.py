"""The ending of a background run, where the output of the cell that began it cannot take it.

A page forgets at a reload which outputs may be redrawn, and Databricks redraws only a running
cell's. The ending is then shown under the next cell that runs, and so is saved with the notebook.
"""

from IPython import display as ipython

from ftmagic.api.views.live import Bundle
from ftmagic.host.runtime import current_shell, detect_runtime, read_signals


class LateOutput:
    """It is made in the cell that begins the run, and `offer` may be called from any thread."""

    def __init__(self) -> None:
        self._shell = current_shell()
        self._page = self._present_page()
        self._bundle: Bundle = {}

    def offer(self, bundle: Bundle) -> None:
        if self._page:
            self._bundle = bundle
            self._shell.events.register("post_run_cell", self._after_cell)

    def _after_cell(self, result: object = None) -> None:
        self._shell.events.unregister("post_run_cell", self._after_cell)
        on_databricks = detect_runtime(read_signals()).name == "databricks"
        if on_databricks or self._present_page() != self._page:
            ipython.display(self._bundle, raw=True)

    def _present_page(self) -> str | None:
        """Each load of a page speaks to the kernel under a session id of its own."""
        kernel = getattr(self._shell, "kernel", None)
        return kernel and str(kernel.get_parent().get("header", {}).get("session", "unknown"))
