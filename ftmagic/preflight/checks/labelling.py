"""Rows that a teacher has left without an answer, and corrections that find no row."""

from ftmagic.messages import Occurrences, counted
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.labelling import Correcting, Teaching


@check("teacher-unanswered", "recipe")
def the_teacher_answers_every_row(teaching: Teaching | None = None) -> Findings:
    """Whether rows are left out because the teacher gave no answer that fits."""
    if teaching and (unanswered := teaching.unanswered):
        count = sum(map(len, unanswered.values()))
        reasons = [
            f"{len(places):,} where {why}, as {places[0]}" for why, places in unanswered.items()
        ]
        yield found(
            "warning",
            f"Training leaves out {counted(count, 'row')} with no fitting answer from the teacher.",
            'The report\'s `to_dict()["teacher"]["unanswered"]` names each. Running the cell again '
            "asks those that got no reply.",
            evidence="; ".join(reasons),
            key="teacher",
        )
    if teaching and teaching.over_the_limit:
        yield found(
            "warning",
            f"`max_calls` is {teaching.max_calls:,}, which leaves "
            f"{counted(teaching.over_the_limit, 'row')} unasked and out of training.",
            "Raise it to have them answered. The stored answers are not paid for again.",
            key="teacher",
        )


@check("corrections-unmatched", "recipe")
def every_correction_finds_a_row(correcting: Correcting | None = None) -> Findings:
    """Whether a correction has a prompt that no row has."""
    if unmatched := correcting.unmatched if correcting else Occurrences():
        yield found(
            "warning",
            f"No row has the prompt of {counted(unmatched.count, 'correction')}.",
            "A correction finds its row by the prompt's text. If that was edited, edit it in both.",
            evidence=unmatched,
            key="corrections",
        )
