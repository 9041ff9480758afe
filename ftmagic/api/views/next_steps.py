"""The lines that a run suggests typing next. Each of them means this run and no other."""

import json
import shlex
from pathlib import Path
from typing import Any

from ftmagic.host.runtime import current_shell
from ftmagic.records.events import RunState
from ftmagic.runs.index import address_of

_EXPORT = "a model that needs no ftmagic"


def next_steps(state: RunState, folder: Path) -> list[tuple[str, str]]:
    """Each line of code, and what it does."""
    shell, address = current_shell(), address_of(folder)
    command, word = "%finetune" if shell else "ftmagic", shlex.quote(address)
    variable = _variable_holding(folder, shell.user_ns, state.name) if shell else None
    run = variable or f"ftmagic.open_run({json.dumps(address, ensure_ascii=False)})"
    if not state.ended:
        steps = [
            (f"{command} attach {word}", "see how it stands now, or how it ended"),
            (f"{command} stop {word}", "save a checkpoint and stop"),
        ]
        if shell:
            steps.append((f"{run}.wait()", "in a job: wait, and raise if it fails"))
        return steps
    if not state.ended.adapter:
        return []
    if not shell:
        return [(f"ftmagic export {word} merged FOLDER", _EXPORT)]
    return [
        *([(f"{run}.scores", "where it goes wrong")] if state.scored else []),
        (f'{run}.evaluate("unseen.csv")', "scores on other rows, beside the base's"),
        (f"{run}.compare()", "answers before and after, side by side"),
        (f"{run}.predict(table)", "its rows, each with a prediction"),
        (f'{run}.generate(["your prompt"])', f"or %finetune chat {word}"),
        # By its id, since this output stays in the notebook when a later cell takes the variable.
        (f"%finetune export {word} merged my-model", _EXPORT),
    ]


def _variable_holding(folder: Path, variables: dict[str, Any], preferred: str) -> str | None:
    names = [
        name
        for name, value in list(variables.items())
        if not name.startswith("_")
        and (type(value).__module__, type(value).__name__) == ("ftmagic.api.run", "Run")
        and value.path == folder
        and not value._is_deleted  # noqa: SLF001  # `status` would read events from this thread
    ]
    return preferred if preferred in names else next(iter(names), None)
