"""Whether the libraries are whole, agree with each other and the driver, and reach the Hub."""

import re
from urllib.parse import urlsplit

from ftmagic.host.stale import RESTART
from ftmagic.host.versions import SUPPORTED, install_line
from ftmagic.messages import code, listing
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.host import Host, Installation

# The first driver on which each major version of CUDA runs, from NVIDIA's release notes.
_FIRST_DRIVER = {11: 450, 12: 525, 13: 580}
# NF4 itself is off by about a tenth.
_MOST_PRODUCT_ERROR = 0.2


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
