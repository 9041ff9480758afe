"""Whether the tokenizer and its chat template can carry the rows."""

from ftmagic.messages import counted
from ftmagic.preflight.left_out import harmful_rows
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.data import Data
from ftmagic.records.facts import Route
from ftmagic.records.model import Model


@check("no-chat-template", "recipe")
def has_a_template(data: Data, model: Model) -> Findings:
    """Whether the tokenizer has a chat template, where the rows are conversations."""
    if data.conversations and not data.template.own:
        yield found(
            "fixed",
            f"{model.name} has no chat template, so turns are written as `User:` and "
            f"`Assistant:`, and answers end on `{data.template.stop_token}`. That template is "
            "saved with the adapter.",
            "For tools or reasoning, add `chat_template: chatml`. An instruct model usually needs "
            "fewer rows.",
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
            "Reorder or merge their turns as it asks; or add `chat_template: chatml`, which takes "
            "any order; or leave those rows out with `ignore: [template-rejects-roles]`.",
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
            f"The chat template silently drops part of {counted(lost.count, 'row')}, so the model "
            "would never see it.",
            "Add the line `chat_template: chatml`, which carries tools and reasoning. Or leave "
            "those rows out with `ignore: [template-drops-turns]`.",
            in_code="Choose a model whose template carries it, or leave those rows out.",
            evidence=lost,
        )
    elif data.conversations:
        yield found("ok", "Every turn appears in what the template writes.")


@check("prompt-prefix-mismatch")
def prompts_match_their_use(data: Data, route: Route) -> Findings:
    """Whether an answer follows the same prompt in training as in use."""
    if differing := data.having("prompt_differs"):
        yield found(
            "error" if route == "recipe" else "warning",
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
def one_bos(data: Data, route: Route) -> Findings:
    """Whether any row starts with two BOS tokens."""
    if (doubled := data.having("double_bos")) and route == "recipe":
        which = "in which the BOS token is doubled"
        yield harmful_rows(data, "double_bos", which, "Remove it from their text.")
    elif doubled:
        yield found(
            "warning",
            f"The BOS token is doubled in {counted(doubled.count, 'row')}.",
            "The text already has the template's, and the tokenizer adds another. Give the trainer "
            "`messages`, or tokenize with `add_special_tokens=False`.",
            evidence=doubled,
        )
    else:
        yield found("ok", "No row starts with two BOS tokens.")


@check("special-tokens-in-text", "recipe")
def turns_hold_no_control_tokens(data: Data) -> Findings:
    """Whether the text of a turn spells one of the model's special tokens."""
    if data.having("special_in_text"):
        which = "whose text spells a special token, which the model reads as that token"
        fix = "Remove it: the template adds the tokens around each turn."
        yield harmful_rows(data, "special_in_text", which, fix)
