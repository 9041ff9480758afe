"""The host: its libraries, its MLflow, and what it or advice from the web has set."""

import re
from urllib.parse import urlsplit

from ftmagic.host.variables import FOLKLORE
from ftmagic.host.versions import RESTART, SUPPORTED, install_line
from ftmagic.messages import code, listing
from ftmagic.preflight.checks.devices import USE_A_GUARD
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.host import Host, Installation
from ftmagic.records.trainer import OwnTrainer

# The first driver on which each major version of CUDA runs, from NVIDIA's release notes.
_FIRST_DRIVER = {11: 450, 12: 525, 13: 580}
# NF4 itself is off by about a tenth.
_MOST_PRODUCT_ERROR = 0.2

_AZURE_PARAMETERS = 200


def autologged(integrations: list[str]) -> str:
    return "on for " + listing("mlflow.autolog()" if n == "mlflow" else n for n in integrations)


@check("mlflow-autologging", "recipe")
def autologging_is_kept_away(host: Host) -> Findings:
    """Whether MLflow autologging would wrap the trainer."""
    if host.autologging:
        message = "Kept MLflow autologging away from the trainer. It stays on in this notebook."
        yield found("fixed", message, evidence=autologged(host.autologging))
    else:
        yield found("ok", "MLflow autologging is off.")


@check("mlflow-autologging", "trainer", "host")
def no_autologging(host: Host) -> Findings:
    """Whether MLflow autologging would wrap the trainer."""
    if {"mlflow", "transformers"} & set(host.autologging):
        yield found(
            "warning",
            'MLflow autologging is on. It can log a trainer despite `report_to="none"`, and after '
            "a failure the next attempt logs into the same run.",
            USE_A_GUARD,
            evidence=autologged(host.autologging),
        )
    else:
        yield found("ok", "MLflow autologging leaves trainers alone.")


@check("train-wrapped")
def train_is_stock(trainer: OwnTrainer) -> Findings:
    """Whether something has taken the place of `Trainer.train`."""
    if staying := [each.name for each in trainer.wrappers if not each.can_be_bypassed]:
        yield found(
            "warning",
            f"`Trainer.train` is wrapped by {code(staying)}. That cannot be unwrapped safely, so "
            "it stays, and it ran around the trial step too.",
            "If it is not yours, restart the kernel without it, or train with `%%finetune`, whose "
            "worker has no patches.",
        )
    elif trainer.wrappers:
        hosts = listing(each.name for each in trainer.wrappers)
        yield found("ok", f"`Trainer.train` is wrapped only by {hosts}, which a guard bypasses.")
    else:
        yield found("ok", "`Trainer.train` is the stock one.")


@check("folklore-variables")
def no_folklore(host: Host) -> Findings:
    """Whether variables are set that advice on the web recommends, and that cure nothing."""
    if names := host.folklore_variables:
        yield found(
            "warning",
            f"Setting {code(names)} cures nothing.",
            "Remove what was copied from the same advice. `%finetune explain` gives an error's "
            "real cause.",
            evidence="; ".join(f"{name}: {FOLKLORE[name]}" for name in names),
        )
    else:
        yield found("ok", "No variable is set that only advice on the web believes in.")


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


@check("version-mismatch")
def versions_are_supported(host: Host) -> Findings:
    """Whether the installed libraries are within the versions that ftmagic is written for."""
    outside = {
        name: version
        for name, (first, end) in SUPPORTED.items()
        if (version := host.versions.get(name))
        and (_release(version) < _release(first) or (end and _release(version) >= _release(end)))
    }
    if outside:
        named = listing(f"{name} {version}" for name, version in outside.items())
        message = f"ftmagic is not written for {named}, so its findings may be wrong."
        yield found("warning", message, f"Run `{install_line(*outside)}`. {RESTART}")
    else:
        yield found("ok", "The libraries are in versions that go together.")


@check("notebook-install-broken", "trainer", "host")
def loaded_is_installed(host: Host, installation: Installation | None = None) -> Findings:
    """Whether the libraries import, and are loaded in the versions that are on disk."""
    broken = installation.import_errors if installation else {}
    if stale := host.stale_imports:
        pairs = (f"{name} {was} (now {host.versions[name]})" for name, was in stale.items())
        message = f"This kernel still runs {listing(pairs)}, mixed with newer files from disk."
        yield found("warning", message, RESTART)
    for name, error in broken.items():
        version = (host.versions.get(name) or "").partition("+")[0]
        same = f"{name}=={version}" if version else name
        fix = f"Install it again, with `%pip install --force-reinstall --no-deps {same}`."
        if "torchvision" in name + error:
            fix = "torch no longer matches torchvision: `%pip uninstall -y torchvision`."
        yield found("error", f"`import {name}` fails.", f"{fix} {RESTART}", evidence=error)
    if not stale and not broken:
        yield found("ok", "The libraries that are loaded are those on disk.")


@check("old-torchao", "trainer", "host")
def torchao_suits_peft(host: Host) -> Findings:
    """Whether the host's torchao is older than PEFT accepts, as Colab's and Kaggle's is."""
    torchao, peft = host.versions.get("torchao"), host.versions.get("peft")
    if torchao and peft and _release(torchao) < (0, 16):
        raises = _release(peft) < (0, 22)
        yield found(
            "error" if raises else "warning",
            f"torchao {torchao} is too old for PEFT {peft}, which "
            f"{'can raise' if raises else 'warns'} when it attaches adapters.",
            "LoRA does not need it: `%pip uninstall -y torchao`.",
        )


@check("driver-too-old")
def driver_suits_torch(host: Host, installation: Installation) -> Findings:
    """Whether the NVIDIA driver can run the CUDA that torch was built with."""
    if not host.driver or not (cuda := installation.torch_cuda):
        return
    needed = _FIRST_DRIVER.get(_release(cuda)[0])
    if needed and _release(host.driver)[0] < needed:
        yield found(
            "error",
            f"torch was built with CUDA {cuda}, which needs driver {needed} or later, and this "
            f"machine has {host.driver}.",
            "Install the build of torch for an earlier CUDA, or go back to the host's own torch. "
            "The version of `nvcc` plays no part.",
        )
    elif needed:
        yield found("ok", f"Driver {host.driver} runs torch's CUDA {cuda}.")


@check("4bit-product-wrong")
def product_is_right(installation: Installation) -> Findings:
    """Whether a real 4-bit product, forward and backward, runs and gives the right result."""
    fix = f"Run `{install_line('bitsandbytes')}`, and leave torch as it is. {RESTART}"
    if failure := installation.product_failure:
        yield found("error", "A 4-bit product fails here.", fix, evidence=failure)
    elif (error := installation.product_error) is None:
        yield found("not_checked", "No 4-bit product could be tried.")
    elif error < _MOST_PRODUCT_ERROR:
        yield found("ok", f"A 4-bit product ran, {error:.0%} from the exact one, as NF4 should.")
    else:
        yield found("error", f"A 4-bit product is {error:.0%} from the exact one.", fix)


@check("hub-unreachable")
def hub_answers(installation: Installation) -> Findings:
    """Whether the Hub or its mirror answers, and accepts the token."""
    if not (hub := installation.hub):
        yield found("not_checked", "The Hub was not asked.")
    elif hub.offline:
        yield found("ok", "`HF_HUB_OFFLINE` is set, so only cached models and folders are used.")
    elif hub.problem:
        yield found(
            "warning",
            f"{hub.endpoint} does not answer, so only cached models and folders can be used.",
            "Allow the connection (on Kaggle, switch Internet on), or set `HF_ENDPOINT` to a "
            "mirror.",
            evidence=hub.problem,
        )
    elif hub.token == "refused":
        message = f"{hub.endpoint} refuses your token, so gated and private models will fail."
        yield found("warning", message, "Make a new one, and set it as `HF_TOKEN`.")
    else:
        token = {"none": "no token is set", "accepted": "it accepts your token"}
        yield found("ok", f"{hub.endpoint} answers; {token.get(hub.token, 'a token is set')}.")


@check("token-goes-to-mirror")
def token_stays_with_the_hub(installation: Installation) -> Findings:
    """Whether the Hub token is sent to a third party."""
    hub = installation.hub
    if hub and hub.token != "none" and urlsplit(hub.endpoint).hostname != "huggingface.co":
        yield found(
            "warning",
            f"Your Hub token is sent to {hub.endpoint} with every request.",
            "If that mirror is not your own, set `HF_HUB_DISABLE_IMPLICIT_TOKEN=1`.",
        )


@check("hub-endpoint-too-late", "trainer", "host")
def mirror_is_in_use(host: Host) -> Findings:
    """Whether `HF_ENDPOINT` was set after the Hub's client had read it."""
    asked, used = host.hub_endpoint, host.hub_endpoint_in_use
    if asked and used and asked.rstrip("/") != used.rstrip("/"):
        yield found(
            "warning",
            f"`HF_ENDPOINT` is {code([asked])}, but this kernel still downloads from {used}: the "
            "variable is read once, at import.",
            "Restart the kernel, and set it above every import.",
        )


@check("mlflow-active-run")
def no_run_is_left_open(trainer: OwnTrainer) -> Findings:
    """Whether the trainer would log into an open run that already has a trainer's parameters."""
    if trainer.mlflow and trainer.mlflow.open_run_has_parameters:
        yield found(
            "warning",
            "An MLflow run is open and already has a trainer's parameters, as after a failed cell. "
            "This attempt would log into it, and MLflow refuses to change a parameter.",
            'Call `mlflow.end_run("FAILED")` first.',
        )


@check("mlflow-file-store")
def store_can_be_opened(trainer: OwnTrainer) -> Findings:
    """Whether the MLflow store that the trainer logs to can be opened."""
    if trainer.mlflow and (problem := trainer.mlflow.problem):
        yield found(
            "error",
            "The trainer logs to MLflow, whose store cannot be opened. Recent versions refuse a "
            "folder of runs, and `mlflow-skinny` alone cannot open a database.",
            'Call `mlflow.set_tracking_uri` with a server or "sqlite:///mlflow.db", or pass '
            '`report_to="none"`.',
            evidence=problem,
        )


@check("mlflow-param-limits")
def parameters_are_few_enough(trainer: OwnTrainer) -> Findings:
    """Whether the trainer would log more parameters than Azure ML takes."""
    mlflow = trainer.mlflow
    if mlflow and mlflow.scheme == "azureml" and mlflow.parameters > _AZURE_PARAMETERS:
        yield found(
            "warning",
            f"The trainer logs {mlflow.parameters} parameters, and Azure ML refuses more than "
            f"{_AZURE_PARAMETERS}, which ends the run.",
            f"Set `MLFLOW_MAX_LOG_PARAMS={_AZURE_PARAMETERS}`.",
        )
