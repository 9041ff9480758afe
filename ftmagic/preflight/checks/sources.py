"""What a source holds that does not reach the model."""

from ftmagic.messages import counted
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.data import Data, SourceSummary


@check("files-not-read", "recipe")
def files_are_read(sources: list[SourceSummary]) -> Findings:
    """Whether every file in a folder, or that a pattern matches, is read."""
    for source in sources:
        if unread := source.unread_files:
            yield found(
                "warning",
                f"Passed over {counted(unread.count, 'file')} of `{source.name}`.",
                "If rows are in there, unpack them or save them in the form of the others, under "
                "a name that does not start with `_`. Give documents as a source of their own.",
                evidence=unread,
            )


@check("stray-quotes", "recipe")
def quotes_are_text(sources: list[SourceSummary]) -> Findings:
    """Whether a quote in a tab-separated file could join lines that are each a whole row."""
    for source in sources:
        if stray := source.stray_quotes:
            yield found(
                "warning",
                f"In `{source.name}`, a quote opens on one line and closes on a later one. Each of "
                "those lines is a whole row, so they are read as rows, and the quotes as text.",
                "If they are one cell that holds tabs and line breaks, save the file as CSV.",
                evidence=stray,
            )


@check("turn-keys-not-read", "recipe")
def turn_keys_are_read(data: Data) -> Findings:
    """Whether a turn has a key that neither ftmagic nor the chat template reads."""
    if unread := data.having("unread_key"):
        yield found(
            "warning",
            f"In {counted(unread.count, 'row')} a turn has a key that the model never sees.",
            "Put what the model should read in `content` or `reasoning_content`. To keep an "
            "answer out of the loss, write `loss: false`.",
            evidence=unread,
        )


@check("system-prompt-unused", "recipe")
def system_prompt_is_used(recipe: Recipe, data: Data, sources: list[SourceSummary]) -> Findings:
    """Whether `system` reaches the rows."""
    plain, own = data.having("system_unused"), data.having("own_system")
    rows = sum(source.rows for source in sources if not source.held_out)
    if recipe.system and (plain or own) and plain.count + own.count >= rows:
        why = "each has a system prompt of its own" if own else "plain text has no system turn"
        yield found(
            "error",
            f"No row is trained with `system`, because {why}.",
            "Remove `system`, or those of the rows."
            if own
            else "If the rows hold questions and answers, name those with `columns`.",
            key="system",
        )
    elif recipe.system and plain:
        yield found(
            "warning",
            f"The system prompt is not part of {counted(plain.count, 'row')} of plain text, which "
            "is trained as it stands, without a chat template.",
            "If the rows hold questions and answers, name those with `columns`. Else remove "
            "`system`, unless it is for the conversations of another source.",
            evidence=plain,
            key="system",
        )
