"""Asking the previewer for tokens, so that the kernel needs no tokenizer."""

import threading

from ftmagic.data.rows import SourceRows
from ftmagic.host.helper import Helper, HelperDied
from ftmagic.host.subprocesses import child_environment
from ftmagic.messages import FtmagicError
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.data import Preview
from ftmagic.records.model_files import model_folder
from ftmagic.runs.continuing import resolve_parent
from ftmagic.runs.stages import tokenizer_changes_of
from ftmagic.runs.template_file import template_on_disk

TOKEN_KEYS = {
    "method",
    "model",
    "revision",
    "system",
    "chat_template",
    "special_tokens",
    "template_options",
    "train_on",
    "max_length",
    "long_rows",
}
"""Beside the rows, these are all that decides the tokens."""


class Previewer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._helper: Helper | None = None

    def previews(self, recipe: Recipe) -> list[Preview]:
        """Of all of the recipe's rows, so give it few."""
        recipe, parent = resolve_parent(recipe)
        request = recipe.model_dump(mode="json", include=TOKEN_KEYS)
        request["model"] = model_folder(recipe.model) or recipe.model
        request["chat_template"] = str(template_on_disk(recipe) or recipe.chat_template)
        request["earlier"] = tokenizer_changes_of(parent).model_dump() if parent else {}
        request["data"] = [row for _, row in SourceRows(recipe.data[0], recipe)]
        for turn in (turn for row in request["data"] for turn in row.get("messages", ())):
            if "images" in turn:
                turn["images"] = [each.inline for each in turn["images"]]
        with self._lock:
            environ, helper = child_environment(None), self._helper
            if not helper or helper.process.poll() is not None or helper.environ != environ:
                self.close()
                helper = self._helper = Helper("ftmagic.runs.previewer", environ, stays=True)
            try:
                return [Preview(**each) for each in helper.ask(**request)]
            except HelperDied:
                raise FtmagicError("These rows could not be tokenized.", "Plan says why.") from None

    def close(self) -> None:
        if helper := self._helper:
            self._helper = None
            helper.close()


PREVIEWER = Previewer()
