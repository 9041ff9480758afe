"""A training example on its way from a reader to the model: as a row, and then as tokens."""

from typing import NotRequired, TypedDict

NO_LOSS = -100


class TokenRow(TypedDict):
    """A tokenized row, as the trainer's data set holds it."""

    input_ids: list[int]
    labels: list[int]
    rejected_ids: NotRequired[list[int]]
    rejected_labels: NotRequired[list[int]]
    row: NotRequired[str]
    """For a prompt that has no answer, its `Row` as JSON."""
    extras: NotRequired[dict[str, float]]
    pictures: NotRequired[list[str]]
    text_before: NotRequired[int]
    """The tokens before its first image. Past them, rows with equal ids are not alike."""
