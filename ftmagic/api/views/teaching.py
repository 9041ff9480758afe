"""What the panel says of a teacher and of corrections."""

from collections.abc import Iterator

from ftmagic.api.views.blocks import Part, Small, Table
from ftmagic.messages import counted, listing
from ftmagic.records.facts import Facts
from ftmagic.records.labelling import CORRECTED_WEIGHT, Teaching


def teaching_rows(facts: Facts) -> Iterator[tuple[str, Part | list[Part]]]:
    if teaching := facts.teaching:
        yield "Teacher", [_headline(teaching), *map(Small, _details(teaching))]
    if done := facts.correcting:
        counts = {"change": done.changed, "keep": done.kept, "drop": done.dropped}
        counts |= {"add": done.added, "score on": done.sampled}
        said = listing(f"{verb} {counted(n, 'row')}" for verb, n in counts.items() if n)
        weight = f"In training, a person's answer counts as {CORRECTED_WEIGHT} of the teacher's."
        is_weighed = teaching and done.changed + done.kept + done.added
        headline = f"They {said}." if said else "None applies to a row yet."
        yield "Corrections", [headline, *([Small(weight)] if is_weighed else [])]


def tried_rows(facts: Facts) -> Table | None:
    if not (facts.teaching and facts.teaching.tried):
        return None
    return Table(["Prompt", "Answer"], facts.teaching.tried, title="What the teacher answered")


def _headline(teaching: Teaching) -> str:
    who = f"`{teaching.teacher}` {teaching.destination}"
    if not teaching.rows:
        return f"Every row has an answer, so nothing goes to {who}."
    if not teaching.to_ask:
        return f"{teaching.answered:,} of {counted(teaching.rows, 'row')} are answered by {who}."
    tokens = f", about {teaching.tokens_to_send:,} tokens," if teaching.tokens_to_send else ""
    return f"Training sends {counted(teaching.to_ask, 'row')}{tokens} to {who}."


def _details(teaching: Teaching) -> Iterator[str]:
    if not teaching.rows:
        return
    shown = f", and it sees {counted(teaching.examples, 'answered row')}" * bool(teaching.examples)
    yield f"Its answers are held to {teaching.form}{shown}."
    tokens = f" and {teaching.tokens:,} tokens" if teaching.tokens else ""
    stored = f"{counted(teaching.answered, 'answer')} are stored, and are not paid for again."
    spent = f"{teaching.calls:,} of at most {counted(teaching.max_calls, 'call')}{tokens}"
    yield f"It has taken {spent}." + f" {stored}" * (teaching.answered > 1)
