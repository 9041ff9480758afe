"""Trying the installation: its imports, a 4-bit product on the device, and the Hub.

It is a process of its own, so that the kernel neither starts CUDA nor keeps a broken import.
"""

from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ftmagic.host.secrets import scrubbed
from ftmagic.host.storage import survey_storage
from ftmagic.records.facts import Device
from ftmagic.records.host import HubAccess, Installation

_IMPORTS = {
    "torch": "torch",
    "torchvision": "torchvision",
    "datasets": "datasets",
    "accelerate": "accelerate",
    "transformers": "transformers.trainer",
    "bitsandbytes": "ftmagic.models.libraries",
    "peft": "peft",
    "trl": "trl.trainer.sft_trainer",
}
_PUBLIC_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def replies() -> Iterator[object]:
    found: dict[str, Any] = {"import_errors": _import_errors()}
    device = None
    if "torch" not in found["import_errors"]:
        import torch

        from ftmagic.models.device import find_device

        found["torch_cuda"] = torch.version.cuda
        try:
            device = find_device()
            found["product_error"] = _product_error(device)
        except Exception as error:
            found["product_failure"] = _described(error)
    if find_spec("huggingface_hub"):
        from huggingface_hub import constants

        found["cache"] = survey_storage(Path(constants.HF_HUB_CACHE), "local")
        found["hub"] = ask_hub(constants.ENDPOINT)
    yield Installation(**found).model_dump(mode="json")
    yield device and device.model_dump(mode="json")


def ask_hub(endpoint: str) -> HubAccess:
    import huggingface_hub as hub

    shown = scrubbed(endpoint)
    if hub.constants.HF_HUB_OFFLINE:
        return HubAccess(endpoint=shown, offline=True)
    try:
        url = hub.hf_hub_url(_PUBLIC_MODEL, "config.json", endpoint=endpoint)
        hub.get_hf_file_metadata(url, token=False, endpoint=endpoint)
    except Exception as error:  # the client's HTTP library, and so its errors, differ by version
        if _status(error) not in (401, 404):  # a mirror need not hold that model
            return HubAccess(endpoint=shown, problem=_described(error))
    if not (token := hub.get_token()) or hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN:
        return HubAccess(endpoint=shown)
    try:
        hub.HfApi(endpoint).whoami(token)
    except Exception as error:
        return HubAccess(endpoint=shown, token="refused" if _status(error) == 401 else "unverified")
    return HubAccess(endpoint=shown, token="accepted")


def _status(error: BaseException) -> int | None:
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next((each.status_code for each in responses if each is not None), None)


def _import_errors() -> dict[str, str]:
    """The libraries that fail to import.

    Only the first is named, since the libraries after it import it too.
    """
    for name, module in _IMPORTS.items():
        try:
            if name != "torchvision" or find_spec(name):
                imported = import_module(module)
            if name == "bitsandbytes":
                imported.import_bitsandbytes()
        except Exception as error:
            return {name: _described(error.__cause__ or error)}
    return {}


def _product_error(device: Device) -> float:
    import torch

    from ftmagic.models.device import DTYPES
    from ftmagic.preflight.planning.precision import best_precision

    bitsandbytes, dtype = import_module("bitsandbytes"), DTYPES[best_precision(device)[0]]
    weight = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    layer = bitsandbytes.nn.Linear4bit(256, 256, False, dtype, quant_type="nf4")
    layer.load_state_dict({"weight": weight})
    inputs = torch.eye(256, dtype=dtype, device=device.torch_name, requires_grad=True)
    outputs = layer.to(device.torch_name)(inputs)
    outputs.backward(inputs.detach())
    assert inputs.grad is not None
    results = (outputs.detach().T, inputs.grad)
    return max(float((each.float().cpu() - weight).norm() / weight.norm()) for each in results)


def _described(error: BaseException) -> str:
    return scrubbed(f"{type(error).__name__}: {error}")[:500]
