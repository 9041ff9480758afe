"""After a failure: `%finetune explain` and `%finetune free`."""

import gc
import os
import sys
from typing import TYPE_CHECKING

from ftmagic.api.reports import Report
from ftmagic.api.run import Run
from ftmagic.api.views.blocks import Verdict
from ftmagic.api.views.rendering import Note
from ftmagic.doctor.last_error import (
    failing_cell,
    failing_load,
    last_error,
    latest_cell_with,
)
from ftmagic.host import internals, tensor_memory
from ftmagic.host.diagnosis.explain import diagnose, error_text, headline
from ftmagic.host.diagnosis.renamed import refused_name
from ftmagic.messages import Finding, FtmagicError, code, counted, listing, size
from ftmagic.runs.held_model import release_held_model

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


_VARIABLES_NAMED = 12


def explain(shell: "InteractiveShell", pasted: str) -> Note:
    """The cause and cure of a pasted message, of the run or error that a variable holds, or else of
    the last error."""
    subject = shell.user_ns.get(pasted.removeprefix("$"), pasted) if pasted else last_error()
    if isinstance(subject, Run | Report):
        report = subject.report if isinstance(subject, Run) else subject
        return _explanation([each for each in report.findings if each.level == "error"])
    if isinstance(subject, FtmagicError):
        return _explanation(subject.findings)
    if subject is None:
        sentence = "No cell has failed. To explain a message, paste it below `%%finetune explain`."
        return Note(Verdict("quiet", "Nothing to explain", sentence))
    if isinstance(subject, BaseException):
        text, source = error_text(subject), failing_cell(subject, shell)
        finding = diagnose(text, source=source, load=failing_load(subject), has_token=_has_token())
    else:
        text, name = pasted, refused_name(pasted)
        finding = diagnose(text, source=latest_cell_with(name, shell) if name else "")
    if finding:
        return _explanation([finding])
    return Note(
        Verdict("quiet", "Not known", "ftmagic does not know the cause of this error."),
        rows=[
            ("Error", headline(text)),
            ("Next", "`%finetune doctor` checks the host, and `%finetune doctor NAME` a trainer."),
        ],
    )


def _explanation(errors: list[Finding]) -> Note:
    if not errors:
        return Note(Verdict("quiet", "Nothing to explain", "That run has no error."))
    if all(each.id == "worker-failed" for each in errors):
        return Note(Verdict("quiet", "Not known", "The cause is not established."), errors)
    return Note(Verdict("fixed", "Explained", "The cause, and its cure."), errors)


def _has_token() -> bool | None:
    hub = sys.modules.get("huggingface_hub")
    has_token = hub.get_token() is not None if hub else "HF_TOKEN" in os.environ or None
    internals.forget_colab_secret()  # so that one which is added on this advice is found
    return has_token


def free(shell: "InteractiveShell") -> Note:
    released = sum(tensor_memory.pinned_by_history(shell).values())
    outputs = tensor_memory.forget_history(shell)
    release_held_model()
    gc.collect()
    if (cuda := sys.modules.get("torch.cuda")) and cuda.is_initialized():
        cuda.empty_cache()
    dropped = f" and {listing(f'`Out[{number}]`' for number in outputs)}" if outputs else ""
    sentence = f"Let go of the last traceback{dropped}"
    sentence += f", which alone held {size(released)}." if released else ". Nothing else was held."

    by_content: dict[frozenset[tuple[str, int]], list[str]] = {}
    held = tensor_memory.variables_holding(shell)
    for name, storages in held.items():
        by_content.setdefault(frozenset(storages), []).append(name)
    groups = sorted(by_content.values(), key=lambda names: -sum(held[names[0]].values()))
    rows = [
        ("" if index else "Still held", _holding(names, held[names[0]]))
        for index, names in enumerate(groups[:_VARIABLES_NAMED])
    ]
    if more := len(groups[_VARIABLES_NAMED:]):
        rows.append(("", f"and {counted(more, 'smaller variable')}"))
    if groups:
        advice = "Memory that several variables share is freed with the last of them."
        rows.append(("Next", f"`del` those that you no longer need, and run this again. {advice}"))
    return Note(Verdict("ok", "Freed", sentence), rows=rows)


def _holding(names: list[str], storages: tensor_memory.Storages) -> str:
    devices = listing(sorted({device for device, _ in storages}))
    return f"{code(names)}: {size(sum(storages.values()))} on {devices}"
