"""A run's state without any row, prompt or answer, for a record that leaves its folder."""

from dataclasses import replace

from ftmagic.messages import Finding, Occurrences
from ftmagic.records.events import RunState
from ftmagic.records.facts import Facts

_IN_THE_RUN = "Its cause may quote a row, so it stands only in the run's own report."


def without_rows(state: RunState) -> RunState:
    """A check's message gives counts, and its evidence the rows. Any other message may do both."""
    checked, notices = (
        [each.model_copy(update={"evidence": ""}) for each in findings]
        for findings in (state.preflight.findings, state.notices)
    )
    preflight = {"facts": _facts(state.facts), "findings": checked}
    failures = {"failures": list(map(_bare, state.ended.failures))} if state.ended else {}
    return replace(
        state,
        preflight=state.preflight.model_copy(update=preflight),
        trained=state.trained and _facts(state.trained),
        ended=state.ended and state.ended.model_copy(update=failures),
        notes=list(map(_bare, state.notes)),
        notices=notices,
        samples=None,
        scored=None,
    )


def _bare(finding: Finding) -> Finding:
    return Finding(id=finding.id, level=finding.level, message=_IN_THE_RUN, key=finding.key)


def _facts(facts: Facts) -> Facts:
    data, answers, sampled = facts.data, facts.answers, facts.sampled
    if data:
        images = data.images and data.images.model_copy(update={"thumbnails": []})
        faults = {fault: Occurrences(count=each.count) for fault, each in data.faults.items()}
        hidden: dict[str, object] = {"previews": [], "system": None, "tools": None}
        data = data.model_copy(update=hidden | {"images": images, "faults": faults})
    if answers:
        counts = {n: Occurrences(count=v.count) for n, v in answers if isinstance(v, Occurrences)}
        answers = answers.model_copy(update=counts)
    sampled = sampled and sampled.model_copy(update={"examples": []})
    return facts.model_copy(update={"data": data, "answers": answers, "sampled": sampled})
