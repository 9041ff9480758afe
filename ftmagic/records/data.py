"""What is known about the sources, and about the rows once they are tokenized."""

from typing import Any, Literal, NotRequired, TypedDict

from ftmagic.messages import Occurrences, Record
from ftmagic.records.costs import StepShape
from ftmagic.records.trainer import Targets
from ftmagic.serving.cells import ColumnType
from ftmagic.serving.chat import Template

RowKind = Literal["answers", "pairs", "prompts"]
Fault = Literal[
    "cut", "no_stop", "cut_away", "no_answer", "empty_answer", "empty_prompt", "rejected",
    "turn_lost", "prompt_differs", "system_folded", "double_bos", "special_in_text", "duplicate",
    "leaked", "stop_masked", "unknown_role", "string_arguments", "null_keys", "missing_cell",
    "pair_equal", "pair_equal_cut", "seen_before", "system_unused", "unread_key", "own_system",
    "labels_replaced", "pixel_boxes",
]  # fmt: skip
HARMFUL_FAULTS: dict[Fault, str] = {
    "no_stop": "stop-token-not-trained",
    "empty_answer": "empty-answers",
    "empty_prompt": "empty-prompts",
    "special_in_text": "special-tokens-in-text",
    "double_bos": "double-bos",
    "leaked": "eval-rows-in-training",
    "seen_before": "eval-rows-in-training",
}
"""A row with one of these would teach or score wrongly. Each has the id of its finding."""

IMBALANCED = "labels-imbalanced"
"""The id of the finding under which rare labels are repeated, unless `ignore` lists it."""

NO_LOSS = -100


class SourceSummary(Record):
    name: str
    held_out: bool = False
    part: str | None = None
    """Which sheet or split, or how many files."""
    shape: str
    rows: int
    columns: dict[str, str] = {}
    """The columns' names, by role."""
    column_types: dict[str, ColumnType] = {}
    """The types of the columns that play a role."""
    unused_columns: list[str] = []
    skipped: dict[str, int] = {}
    """Lines that are not rows, by kind: empty ones, a title, a repeated header."""
    encodings: list[str] = []
    """The files' encodings other than UTF-8."""
    unread_files: Occurrences = Occurrences()
    """Files that were not read, in its folder, or matched by its pattern."""
    stray_quotes: Occurrences = Occurrences()
    """Lines that were read as rows of their own, though a quote would have joined them."""
    sampled_from: int | None = None
    weight: float | None = None
    likely_groups: dict[str, int] = {}
    """Columns whose values repeat as a customer's or a product's would, with how many they have."""


class Piece(Record):
    """A stretch of a row's tokens."""

    text: str
    trained: bool
    special: bool


class Preview(Record):
    origin: str
    tokens: int
    cut_tokens: int
    pieces: list[Piece]


class Histogram(Record):
    """Row lengths before any cut. Bin `i` starts at `first + i * width` tokens."""

    first: int
    width: int
    counts: list[int]


class Thumbnail(Record):
    origin: str
    jpeg: str
    """The image as the model gets it, in base64."""
    size: tuple[int, int]
    seen_size: tuple[int, int] | None = None
    tiles: int = 0
    """The size at which the model gets the whole image, and the tiles that it gets beside that."""
    tokens: int


class FirstRows(Record):
    """What the form previews."""

    previews: list[Preview] = []
    thumbnails: list[Thumbnail] = []


class Images(Record):
    """The images of a run's rows."""

    count: int
    """The number of different images."""
    size: int | None
    """The limit that the model's processor was given. None where it has a size of its own."""
    fewest_tokens: int
    most_tokens: int
    most_values: int
    """The most values of one image's pixels, as the tower gets them."""
    thumbnails: list[Thumbnail] = []


class Data(Record):
    """The tokenized rows. Counts of rows and tokens are of what is trained on."""

    rows: int
    kind: RowKind = "answers"
    for_a_classifier: bool = False
    """Then no token carries loss. Until an encoder reads the rows, the tokens are estimates."""
    for_extraction: bool = False
    """Whether the model learns to find fields in the text, which takes more steps."""
    reading: str = ""
    """How an encoder reads a row."""
    examined: int | None = None
    """Set where only this many of the rows were looked at. Tokens and faults are then theirs."""
    conversations: int = 0
    eval_rows: int = 0
    eval_reason: str = ""
    held_out_numbers: list[int] = []
    """The numbers of the evaluation rows, or of a few thousand of them, counted through the
    snapshot's training and then evaluation rows."""
    validation_numbers: list[int] = []
    """The evaluation rows that choose the step or the candidate, and so give no closing score."""
    fits_validation: bool = False
    """Whether a linear head is also fitted on those, since cross-validation has no need of them."""
    earlier_rows_unknown: bool = False
    """Whether it continues a run of which it is not known what it trained on."""
    tokens: int
    trained_tokens: int
    longest: int
    """The longest row's tokens, before any cut."""
    median: int = 0
    longest_answer: int = 0
    max_length: int
    largest_token_id: int = 0
    special_tokens: dict[int, str] = {}
    """The special tokens that the rows use."""
    template: Template = Template()
    system: str | None = None
    tools: list[dict[str, Any]] | None = None
    """What every training row has, or else the recipe's `system`. A bare prompt gets these."""
    distinct_prompts: int = 0
    distinct_answers: int = 0
    rows_dropped: int = 0
    left_out_for: list[Fault] = []
    """The harmful faults for which a row is left out."""
    left_out_numbers: list[int] = []
    """The numbers of the rows that are neither trained nor evaluated on, counted as
    `held_out_numbers`."""
    rows_split: int = 0
    split_into: int = 0
    """How many sequences those became. `rows` counts each, and each repeat by `weight`."""
    extra_totals: dict[str, float] = {}
    """The sum of each of the method's extra columns."""
    faults: dict[Fault, Occurrences] = {}
    """The faults over training and evaluation rows alike."""
    histogram: Histogram | None = None
    previews: list[Preview] = []
    images: Images | None = None
    heavy_updates: list[StepShape] = []
    targets: Targets | None = None
    """What the loss trains on, for the user's own supervised trainer."""

    @property
    def rows_seen(self) -> int:
        return self.examined or self.rows + self.eval_rows

    @property
    def watched_rows(self) -> int:
        """How many rows are evaluated as training goes."""
        return len(self.validation_numbers) or self.eval_rows

    @property
    def test_rows(self) -> int:
        """How many rows are left for the closing score."""
        return self.eval_rows - len(self.validation_numbers)

    def having(self, fault: Fault) -> Occurrences:
        return self.faults.get(fault, Occurrences())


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
    """The names of its images. TRL would take a column `images` for pixels."""
    text_before: NotRequired[int]
    """The tokens before its first image. Past them, rows with equal ids are not alike."""
