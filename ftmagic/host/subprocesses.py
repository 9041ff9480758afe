"""The environment of a fresh interpreter that works for this one."""

import os
import sys
import threading
from pathlib import Path

from ftmagic.host import internals
from ftmagic.host.runtime import detect_runtime, read_signals
from ftmagic.host.secrets import is_another_hub
from ftmagic.host.variables import single_process, without_launcher

_OF_THE_HUB = ("HF_ENDPOINT", "HF_HUB_DISABLE_", "HF_HUB_OFFLINE")


def child_environment(hub_endpoint: str | None, *, all_gpus: bool = False) -> dict[str, str]:
    """Launcher variables are hidden. Tokens, the Hub's address and `sys.path` are handed on."""
    environ = (without_launcher if all_gpus else single_process)(os.environ)
    # What `%pip` and `sys.path.append` have added exists only in this process.
    environ["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    environ |= {"PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    if hub_endpoint and is_another_hub(hub_endpoint):
        environ |= {"HF_ENDPOINT": hub_endpoint, "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    if "HF_TOKEN" not in environ and detect_runtime(read_signals()).name == "colab":
        # Colab hands its secrets to the kernel alone.
        from huggingface_hub import get_token

        if threading.current_thread() is threading.main_thread():  # where Colab can be asked
            internals.forget_colab_secret()
        if token := get_token():
            environ["HF_TOKEN"] = token
    return environ


def hub_variables() -> dict[str, str]:
    """What tells another machine where models come from, and lets it fetch them."""
    from huggingface_hub import get_token

    environ = {name: value for name, value in os.environ.items() if name.startswith(_OF_THE_HUB)}
    return environ | ({"HF_TOKEN": token} if (token := get_token()) else {})
