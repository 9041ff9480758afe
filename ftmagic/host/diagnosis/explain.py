"""The one way from an error's text to a finding, for a notebook's errors and a worker's alike."""

import re
import traceback

from ftmagic.host.diagnosis.known import KNOWN
from ftmagic.host.diagnosis.memory import Load, explain_memory
from ftmagic.host.diagnosis.renamed import explain_renamed
from ftmagic.host.secrets import scrubbed
from ftmagic.messages import Finding, shortened

_NETWORK = re.compile(
    r"couldn't connect to|ConnectError|ConnectionError|ConnectTimeout|ProxyError|SSLError|"
    r"Name or service not known|Temporary failure in name resolution|OfflineModeIsEnabled"
)
_GATED = re.compile(r"gated repo|GatedRepo|is restricted", re.IGNORECASE)
_SET_IT = "as `HF_TOKEN`, or on Colab as the notebook's secret of that name"

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_ERROR_LINE = re.compile(r"^(?:\[rank\d+\]: )?[\w.]*(?:Error|Exception)\b.*", re.MULTILINE)
# Of a longer log the end is read, which is where the error stands.
_MOST_CHARACTERS = 200_000
_LONGEST_CHAIN = 10
_TRACE_CHARACTERS = 6000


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


def error_text(error: BaseException) -> str:
    """Each error of the chain, the first cause first. Source lines would match by accident."""
    chain = [error]
    while len(chain) < _LONGEST_CHAIN and (cause := chain[-1].__cause__ or chain[-1].__context__):
        chain.append(cause)
    return "".join(line for each in chain[::-1] for line in traceback.format_exception_only(each))


def diagnose(
    text: str,
    *,
    source: str = "",
    load: Load | None = None,
    has_token: bool | None = None,
    in_recipe: bool = False,
) -> Finding | None:
    """None where the cause is not known. `source` is the cell that failed."""
    text = scrubbed(_COLOUR.sub("", text[-_MOST_CHARACTERS:]))
    # A pasted traceback quotes library code, in which other messages stand.
    quoted = (line for line in text.splitlines() if not re.match(r"\s*(-*> *)?\d+ {2,}\S", line))
    flat = " ".join(" ".join(quoted).split())
    finding = (
        explain_memory(flat, load, in_recipe)
        or explain_renamed(flat, source)
        or _known(flat, in_recipe)
        or explain_access(flat, has_token)
    )
    return finding and finding.model_copy(update={"evidence": headline(text)})


def headline(text: str) -> str:
    lines = _ERROR_LINE.findall(text) or text.strip().splitlines()[:1] or [""]
    return shortened(scrubbed(lines[-1].strip()), 300)


def _known(text: str, in_recipe: bool) -> Finding | None:
    for each in KNOWN:
        if re.search(each.pattern, text):
            fix = each.in_recipe if in_recipe and each.in_recipe else each.cure
            return Finding(id=each.id, level="error", message=each.cause, fix=fix)
    return None


def is_out_of_memory(error: Exception) -> bool:
    return explain_memory(error_text(error), None, in_recipe=True) is not None


def explain_failure(error: Exception, *, in_recipe: bool, load: Load | None = None) -> Finding:
    text = error_text(error)
    if known := diagnose(text, load=load, in_recipe=in_recipe):
        return known
    return Finding(
        id="worker-failed",
        level="error",
        message=f"ftmagic does not know the cause of this error: {headline(text)}",
        fix="If the recipe has fields under `trainer`, try without them. Else report this trace."
        if in_recipe
        else "Training would fail in the same way, unless the code relies on a callback, which the "
        "trial leaves out. Then ignore `trial-failed`.",
        evidence=scrubbed("".join(traceback.format_exception(error)))[-_TRACE_CHARACTERS:],
    )
