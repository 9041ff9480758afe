"""A model that cannot be fetched: whether the token, the terms or the network is at fault."""

import re

from ftmagic.messages import Finding

_NETWORK = re.compile(
    r"couldn't connect to|ConnectError|ConnectionError|ConnectTimeout|ProxyError|SSLError|"
    r"Name or service not known|Temporary failure in name resolution|OfflineModeIsEnabled"
)
_GATED = re.compile(r"gated repo|GatedRepo|is restricted", re.IGNORECASE)
_SET_IT = "as `HF_TOKEN`, or on Colab as the notebook's secret of that name"


def explain_access(text: str, has_token: bool | None, model: str = "The model") -> Finding | None:
    """`text` is the error with its causes. `has_token` is None where that is not known."""

    def gated(cause: str, fix: str) -> Finding:
        return Finding(
            id="gated-model", level="error", message=f"{model} is gated, {cause}", fix=fix
        )

    if "fine-grained token" in text:
        return gated(
            "and the token is at fault: it is a fine-grained one without access to gated models.",
            "In the token's settings, allow reading the public gated repositories.",
        )
    if _GATED.search(text):
        if re.search(r"\b403\b|not in the authorized list|awaiting a review", text):
            return gated(
                "and the terms are at fault: the token is valid, but its account has no access.",
                "Accept them on the model's page with that account, and wait for any review.",
            )
        if has_token:
            fix = f"Make a new one with read access, and set it {_SET_IT}."
            return gated("and the token is at fault: it was sent, and refused.", fix)
        lack = "none is set" if has_token is False else "none was sent, or it is not valid"
        fix = f"Accept the terms on the model's page, and set a token of that account {_SET_IT}."
        return gated(f"and the token is at fault: {lack}.", fix)
    if _NETWORK.search(text) and re.search(r"huggingface|hf_hub|the Hub|HF_HUB", text):
        return Finding(
            id="hub-unreachable",
            level="error",
            message=f"{model} is not whole in the cache, and the network is at fault: the Hub did "
            "not answer. No token or terms were checked.",
            fix="Allow the connection and unset `HF_HUB_OFFLINE`, name a mirror in `HF_ENDPOINT`, "
            "or load the model from a folder.",
        )
    return None
