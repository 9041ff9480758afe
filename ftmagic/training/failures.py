"""An exception in the worker or in a trial step, as a finding."""

import traceback

from ftmagic.diagnosis.explain import diagnose, error_text, headline
from ftmagic.diagnosis.memory import Load, explain_memory
from ftmagic.host.secrets import scrubbed
from ftmagic.records.findings import Finding

_TRACE_CHARACTERS = 6000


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
