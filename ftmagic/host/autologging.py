"""MLflow autologging, looked at only where something else has imported MLflow."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any


def _utilities() -> Any:
    return sys.modules.get("mlflow.utils.autologging_utils")


def active_integrations() -> list[str]:
    """`mlflow` stands for the global `mlflow.autolog()`, which hooks libraries on import."""
    configs = _utilities().AUTOLOGGING_INTEGRATIONS if _utilities() else {}
    return sorted(name for name, config in configs.items() if not config.get("disable", True))


def suspended() -> AbstractContextManager[object]:
    """Pause autologging and leave its settings alone. MLflow's context does not nest."""
    return _utilities().disable_autologging() if _utilities() else nullcontext()
