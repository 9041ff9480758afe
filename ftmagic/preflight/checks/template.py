"""Whether the tokenizer and its chat template can carry the rows."""

from ftmagic.records.checks import Findings, check, found
from ftmagic.records.facts import Data, Embeddings, Model
from ftmagic.records.trainer import OwnTrainer
from ftmagic.records.wording import code, counted


@check("no-chat-template", "recipe")
def has_a_template(data: Data, model: Model) -> Findings:
    """Whether the tokenizer has a chat template, where the rows are conversations."""
    if data.conversations and not data.template.own:
        yield found(
            "fixed",
            f"{model.name} has no chat template, so turns are written as `User:` and "
            f"`Assistant:`, and answers end on `{data.template.stop_token}`. That template is "
            "saved with the adapter.",
            "An instruct model usually needs fewer rows.",
        )


@check("template-rejects-roles", "recipe")
def template_accepts_the_turns(data: Data) -> Findings:
    """Whether the chat template accepts every row."""
    if folded := data.having("system_folded"):
        yield found(
            "fixed",
            "This template cannot train with a system turn, so the system prompt opens the "
            f"first user turn, in {counted(folded.count, 'row')} and in `generate`.",
        )
    if rejected := data.having("rejected"):
        yield found(
            "error",
            f"The chat template refuses {counted(rejected.count, 'row')}.",
            "Reorder or merge their turns as it asks, or leave those rows out with "
            "`ignore: [template-rejects-roles]`.",
            evidence=rejected,
        )
    elif data.conversations:
        yield found("ok", "The chat template accepts every row.")


@check("template-drops-turns")
def template_keeps_the_turns(data: Data) -> Findings:
    """Whether every turn, tool call and tool list appears in what the template writes."""
    if lost := data.having("turn_lost"):
        yield found(
            "error",
            f"This model's chat template silently drops part of {counted(lost.count, 'row')}, "
            "so the model would never see it.",
            "Choose a model whose template carries it (for tools, such as Qwen 2.5 or Llama 3.1), "
            "or leave those rows out with `ignore: [template-drops-turns]`.",
            in_code="Choose a model whose template carries it, or leave those rows out.",
            evidence=lost,
        )
    elif data.conversations:
        yield found("ok", "Every turn appears in what the template writes.")


@check("prompt-prefix-mismatch")
def prompts_match_their_use(data: Data) -> Findings:
    """Whether an answer follows the same prompt in training as in use."""
    if differing := data.having("prompt_differs"):
        yield found(
            "warning",
            f"In {counted(differing.count, 'row')} the template writes the prompt one way before "
            "an answer, and another way when it asks for one.",
            "Reasoning models expect reasoning in each answer: add it, switch thinking off in "
            "`template_options`, or choose the model's instruct variant.",
            in_code="Reasoning models expect reasoning in each answer: add it, or give training "
            "and use the same `chat_template_kwargs`.",
            evidence=differing,
        )
    elif data.conversations:
        yield found("ok", "Prompts are written the same in training and in use.")


@check("double-bos")
def one_bos(data: Data) -> Findings:
    """Whether any row starts with two BOS tokens."""
    if doubled := data.having("double_bos"):
        message = f"The BOS token is doubled in {counted(doubled.count, 'row')}."
        yield found(
            "warning",
            message,
            "Remove it from their text.",
            in_code="The text already has the template's, and the tokenizer adds another. Give "
            "the trainer `messages`, or tokenize with `add_special_tokens=False`.",
            evidence=doubled,
        )
    else:
        yield found("ok", "No row starts with two BOS tokens.")


@check("special-tokens-in-text", "recipe")
def turns_hold_no_control_tokens(data: Data) -> Findings:
    """Whether the text of a turn spells one of the model's special tokens."""
    if spelt := data.having("special_in_text"):
        yield found(
            "warning",
            f"The text of {counted(spelt.count, 'row')} spells a special token, which the model "
            "reads as that token and not as text.",
            "Remove it: the template adds the tokens around each turn.",
            evidence=spelt,
        )


@check("vocab-resize-mismatch", can_be_ignored=False)
def tokens_have_embeddings(data: Data, model: Model) -> Findings:
    """Whether the embeddings suit the tokens in use, and the base that the adapter will load on."""
    if data.largest_token_id >= model.vocabulary:
        yield found(
            "error",
            f"The rows use token {data.largest_token_id:,}, and the model has "
            f"{model.vocabulary:,} embeddings.",
            "The tokenizer gained tokens that the model lacks: use the model's own tokenizer, or "
            "save the model again after `resize_token_embeddings`.",
            in_code="The tokenizer gained tokens that the model lacks. Reuse one that it has, or "
            "call `model.resize_token_embeddings(len(tokenizer))`.",
            key="model",
        )


@check("vocab-resize-mismatch")
def embeddings_are_the_bases(trainer: OwnTrainer) -> Findings:
    """Whether the embeddings suit the tokens in use, and the base that the adapter will load on."""
    if grown := trainer.adapters.grown_embeddings:
        yield found(
            "warning",
            f"The model has {counted(abs(grown), 'embedding')} {'more' if grown > 0 else 'fewer'} "
            'than its base, so loading the adapter on that base ends in "size mismatch".',
            "For padding, reuse a token and do not resize. Else resize the base in the same way "
            "before the adapter is loaded.",
        )


@check("untrained-special-tokens")
def special_tokens_were_trained(embeddings: Embeddings) -> Findings:
    """Whether the special tokens that the rows use have trained embeddings."""
    if not embeddings.untrained:
        yield found("ok", "The special tokens in use have embeddings of their own.")
        return
    yield found(
        "error",
        f"The model was never trained on {code(embeddings.untrained)}, and LoRA leaves embeddings "
        "frozen, so it could not learn to start or end a turn.",
        "Start from this model's instruct variant.",
        in_code="Start from this model's instruct variant, or pass "
        '`modules_to_save=["embed_tokens", "lm_head"]` to `LoraConfig`.',
        evidence="their vectors are zero, or the same as those of other tokens",
        key="model",
    )
