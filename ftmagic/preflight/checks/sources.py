"""What a source holds that does not reach the model as it should: columns, images and files."""

from ftmagic.messages import counted
from ftmagic.recipe.derived import is_sharded, lora_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.data import Data, SourceSummary
from ftmagic.records.facts import Observed
from ftmagic.records.model import Model
from ftmagic.records.trainer import OwnTrainer

_NAMES = ("image", "images", "img", "photo", "picture", "scan")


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


@check("images-unused", "recipe")
def images_are_read(recipe: Recipe, model: Model, sources: list[SourceSummary]) -> Findings:
    """Whether a model that sees is given the column that seems to hold images."""
    for source in (each for each in sources if model.tower and "image" not in each.columns):
        if name := next((each for each in source.unused_columns if each.lower() in _NAMES), None):
            yield found(
                "error",
                f"The model can see, and the column `{name}` of `{source.name}` is not used.",
                f"If it holds images, add `image: {name}` to `columns`. Else add "
                "`ignore: [images-unused]`.",
                key="columns",
            )


@check("images-unusable", "recipe", can_be_ignored=False)
def images_can_be_trained_on(recipe: Recipe, data: Data) -> Findings:
    """Whether the keys about images have images, and those a model that is whole."""
    if (lora := lora_of(recipe)) and lora.vision and not data.images:
        message = "`lora.vision` adapts the vision tower, and no row holds an image."
        yield found("error", message, "Remove it, or add `image` to `columns`.", key="lora.vision")
    if data.images and is_sharded(recipe):
        message = f"`strategy: {recipe.strategy}` does not take images."
        yield found("error", message, "Remove it: `devices` alone does.", key="strategy")


@check("pixel-boxes", "recipe")
def boxes_fit_their_images(data: Data) -> Findings:
    """Whether answers give boxes in the pixels of an image that the model gets smaller."""
    if boxes := data.having("pixel_boxes"):
        yield found(
            "error",
            f"In {counted(boxes.count, 'row')} the answer seems to give a box in pixels, and the "
            "image is shrunk for the model, so those numbers are no longer places in it.",
            "Give each box in thousandths of the image's width and height, or raise `image_size`. "
            "If the boxes are relative already, add `ignore: [pixel-boxes]`.",
            evidence=boxes,
            key="image_size",
        )


@check("image-ignored", "recipe")
def the_image_matters(observed: Observed) -> Findings:
    """Whether a row's loss changes when it is given another image."""
    if not observed.losses_by_image:
        return
    own, other = observed.losses_by_image
    if own != other:
        yield found("ok", f"The image matters: with another, a loss of {own:.4g} is {other:.4g}.")
    else:
        yield found(
            "error",
            f"A row's loss is {own:.4g} with its own image and with another, so the model does not "
            "see it.",
            "Put the image before the answer, and check that the model's own weights are whole.",
        )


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
