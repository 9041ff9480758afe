"""Faults in the columns that the user's own trainer was given. A recipe's readers leave none."""

from ftmagic.messages import counted
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.data import Data
from ftmagic.records.facts import Observed
from ftmagic.records.trainer import OwnTrainer


@check("pad-is-eos", "trainer")
def stop_token_keeps_its_label(data: Data) -> Findings:
    """Whether the collator masks the real stop token as padding."""
    if masked := data.having("stop_masked"):
        yield found(
            "error" if masked.count > data.rows_seen / 2 else "warning",
            f"In {counted(masked.count, 'row')} the stop token `{data.template.stop_token}` has no "
            "label: it is also the pad token, and the collator masks by id. The loss would look "
            "good, and the model would never stop.",
            "Leave `data_collator` out and use TRL's `SFTTrainer`, which masks by position. Or "
            "give the tokenizer another pad token, such as `tokenizer.unk_token`.",
            evidence=masked,
        )
    elif data.template.stop_ids:
        yield found("ok", "No stop token is masked as padding.")


@check("labels-replaced", "trainer")
def rows_keep_their_labels(data: Data) -> Findings:
    """Whether the collator throws away the labels or the mask that the rows bring."""
    if replaced := data.having("labels_replaced"):
        yield found(
            "error",
            f"In {counted(replaced.count, 'row')} tokens are trained that the row itself masks: "
            "the collator makes labels of its own. The model would learn the prompts too.",
            "Keep the marks in a column `labels`, and pad them with `DataCollatorForSeq2Seq`. With "
            "TRL's `SFTTrainer`, leave `data_collator` out.",
            evidence=replaced,
        )


@check("sharegpt-roles-unmapped", "trainer")
def roles_are_known(data: Data) -> Findings:
    """Whether every turn has a role that chat templates know."""
    if unknown := data.having("unknown_role"):
        yield found(
            "error",
            f"{counted(unknown.count, 'row')} have roles that chat templates drop or print as "
            "they are. TRL renames ShareGPT's keys, and not its roles.",
            "Map `human` to `user` and `gpt` to `assistant`. `%%finetune` does so itself.",
            evidence=unknown,
        )
    elif data.conversations:
        yield found("ok", "Every turn has a role that templates know.")


@check("tool-arguments-as-string", "trainer")
def arguments_are_objects(data: Data) -> Findings:
    """Whether tool calls hold their arguments as objects, as templates expect."""
    if strings := data.having("string_arguments"):
        yield found(
            "warning",
            f"In {counted(strings.count, 'row')} a tool call's arguments are a string, which "
            "templates encode again. The model would learn to write escaped JSON.",
            "Parse them with `json.loads`. `%%finetune` does so itself.",
            evidence=strings,
        )


@check("json-mixed-types", "trainer")
def schemas_are_as_written(data: Data) -> Findings:
    """Whether Arrow has given tools and their arguments the keys of other rows."""
    if padded := data.having("null_keys"):
        yield found(
            "warning",
            f"In {counted(padded.count, 'row')} a tool or a call has keys whose value is null. "
            "Arrow adds those of other rows, and the template prints them.",
            "Keep `tools` as a JSON string, which TRL parses, and calls as `datasets.Json()`.",
            evidence=padded,
        )


@check("csv-values-rewritten", "trainer")
def cells_are_text(data: Data) -> Findings:
    """Whether a reader has turned cells such as `None` or `NA` into missing values."""
    if missing := data.having("missing_cell"):
        yield found(
            "warning",
            f"{counted(missing.count, 'row')} have a missing value that is trained on as `None` "
            "or `nan`. CSV readers make those of empty cells, and of `NA` and `null`.",
            "Read the file with `dtype=str, keep_default_na=False`.",
            evidence=missing,
        )


@check("packing-cross-attention")
def packed_rows_are_apart(trainer: OwnTrainer, observed: Observed) -> Findings:
    """Whether rows that are packed together can see each other."""
    if trainer.packing == "wrapped":
        yield found(
            "warning",
            "`wrapped` packing keeps no boundaries, so each row attends to those before it.",
            "Remove `packing_strategy`, unless this is running text.",
        )
    elif observed.packed_rows_leak:
        yield found(
            "warning",
            "Changing one row of a packed batch changed the next, so they attend to each other.",
            "Pass no `attention_mask` beside the `position_ids`, and keep `use_cache` off. Or do "
            "not pack.",
        )
    elif observed.packed_rows_leak is not None:
        yield found("ok", "Changing one row of a packed batch leaves the next as it is.")
