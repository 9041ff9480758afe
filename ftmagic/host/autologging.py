"""MLflow autologging, looked at only where something else has imported MLflow."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ftmagic.host.internals import is_autologging_suspended

MODULE = "mlflow.utils.autologging_utils"


def _utilities() -> Any:
    return sys.modules.get(MODULE)


def configured_integrations() -> list[str]:
    """`mlflow` stands for the global `mlflow.autolog()`, which hooks libraries on import."""
    configs = _utilities().AUTOLOGGING_INTEGRATIONS if _utilities() else {}
    return sorted(name for name, config in configs.items() if not config.get("disable", True))


def active_integrations() -> list[str]:
    return [] if _utilities() and is_autologging_suspended() else configured_integrations()


def suspended() -> AbstractContextManager[object]:
    """Pause autologging and leave its settings alone."""
    # MLflow's own context does not nest: leaving an inner one would switch autologging back on.
    if not _utilities() or is_autologging_suspended():
        return nullcontext()
    context: AbstractContextManager[object] = _utilities().disable_autologging()
    return context
