"""`environment()`: the host, without importing torch."""

from typing import Any

from ftmagic.api.views.blocks import (
    Rows,
)
from ftmagic.api.views.host import host_rows
from ftmagic.api.views.rendering import Displayed, View
from ftmagic.host.survey import survey_host
from ftmagic.records.host import Host, RuntimeName


class Environment(Displayed):
    """Displayed, it is what `%finetune env` shows."""

    def __init__(self, host: Host) -> None:
        self._host = host

    @property
    def runtime(self) -> RuntimeName:
        """`databricks`, `colab`, `kaggle` or `local`."""
        return self._host.runtime.name

    @property
    def evidence(self) -> list[str]:
        """What `runtime` was told from."""
        return list(self._host.runtime.evidence)

    def to_dict(self) -> dict[str, Any]:
        """Those two, the GPUs, the versions and what the host has set."""
        host = self._host.model_dump(mode="json")
        runtime = host.pop("runtime")
        return {"runtime": runtime.pop("name"), **runtime, **host}

    def _view(self) -> View:
        return View(Rows(host_rows(self._host)))


def environment() -> Environment:
    """The notebook service and machine that this code runs on."""
    return Environment(survey_host())
