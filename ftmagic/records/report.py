"""The report as JSON: what `Report.to_dict()` returns and a run folder keeps."""

import json
from collections.abc import Mapping
from typing import Any

from ftmagic.messages import Record
from ftmagic.records.events import RunState
from ftmagic.records.facts import Facts


def passed(state: RunState) -> bool:
    """Whether everything that was asked for has been checked, without an error."""
    return not state.errors and (state.training_began or state.status == "finished")


def expected_seconds(facts: Facts) -> float | None:
    """Of the steps that are left and their evaluations, at the trial's pace for a token."""
    plan, seen = facts.plan, facts.observed
    if not (plan and seen and plan.tokens_per_update and seen.step_seconds):
        return None
    left: float = plan.updates - (facts.resume.step if facts.resume else 0)
    left *= 1 + (facts.scoring.steps_worth if facts.scoring else 0) / plan.updates
    pace, each = seen.step_seconds / max(seen.rows * seen.row_length, 1), plan.tokens_per_update
    if sampled := facts.sampled:
        per_completion = sampled.mean_tokens * pace + sampled.seconds_per_group / sampled.group_size
        return left * plan.batch_size * per_completion / plan.processes
    return left * each * pace / plan.processes


def report_dict(state: RunState) -> dict[str, Any]:
    facts = state.facts
    return {
        "ok": passed(state),
        "runtime": facts.host.runtime.name,
        "host": _plain(facts.host),
        "device": _plain(facts.device),
        "model": _plain(facts.model),
        "trainer": _plain(facts.trainer),
        "installation": _plain(facts.installation),
        "settings": {name: _plain(value) for name, value in state.preflight.settings.items()},
        "observed": _observed(state),
        "memory": _memory(state),
        "plan": _plain(facts.plan),
        "answers": _plain(facts.answers),
        "scoring": _plain(facts.scoring) | {"kept_step": state.kept_step},
        "sampled": _plain(facts.sampled),
        "expected_seconds": expected_seconds(facts),
        "data": _data(state),
        "findings": [_plain(finding) for finding in state.findings],
    }


def _observed(state: RunState) -> dict[str, object]:
    if observed := state.facts.observed:
        return _plain(observed) | {"layers_recomputed": len(observed.recomputed)}
    trainable = state.facts.trainer and state.facts.trainer.trainable_parameters
    unknown = dict.fromkeys(("layers", "layers_recomputed", "peak_bytes"))
    return unknown | {"trainable_parameters": trainable}


def _memory(state: RunState) -> dict[str, object]:
    if plan := state.facts.plan:
        return _plain(plan.memory) | {"predicted_bytes": plan.memory.predicted_bytes}
    return dict.fromkeys(("predicted_bytes", "limit_bytes", "by_component"))


def _data(state: RunState) -> Mapping[str, object]:
    sources = {"sources": [_plain(source) for source in state.facts.sources]}
    if data := state.facts.data:
        shown = {key: each for key, each in _plain(data).items() if key != "left_out_numbers"}
        return shown | {"rows_truncated": data.having("cut").count} | sources
    keys = ("rows", "rows_dropped", "rows_truncated", "tokens", "trained_tokens")
    return dict.fromkeys(keys) | sources


def _plain(record: Record | None) -> dict[str, Any]:
    # Through text, so that a loss of NaN becomes a string and the result is strict JSON.
    return dict(json.loads(record.model_dump_json())) if record else {}
