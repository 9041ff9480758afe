"""`environment()`: the host, without importing torch."""

from typing import Any

from ftmagic.api.views.html import host_html
from ftmagic.api.views.text import host_text
from ftmagic.host.survey import survey_host
from ftmagic.records.host import Host, RuntimeName


class Environment:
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

    def __repr__(self) -> str:
        return host_text(self._host)

    def _repr_html_(self) -> str:
        return host_html(self._host)


def environment() -> Environment:
    """The notebook service and machine that this code runs on."""
    return Environment(survey_host())
