"""The first row as the model will see it, from a process of its own, kept up with the form."""

import threading

import ipywidgets as widgets

from ftmagic.api.views.rendering import snippet
from ftmagic.api.views.widgets import show_if
from ftmagic.data.guessing import Peek
from ftmagic.data.snapshot import SourceRows
from ftmagic.host.helper import Helper, HelperDied, child_environment
from ftmagic.messages import FtmagicError, RecipeError
from ftmagic.recipe.derived import model_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.recipe.sources import Source
from ftmagic.records.checkpoints import model_folder
from ftmagic.records.data import Preview
from ftmagic.records.ladder import AUTO, ModelName
from ftmagic.runs.stages import tokenizer_changes_of
from ftmagic.runs.start import resolve_parent
from ftmagic.runs.user_code import template_on_disk
from ftmagic.ui.form.draft import Draft
from ftmagic.ui.form.editor import BackgroundTask, Editor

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
"""Beside the rows, the only keys that decide the tokens."""

_KEYS = (*sorted(TOKEN_KEYS), "data", "columns", "rewards", "batch_size", "trainer")


class Previewer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._helper: Helper | None = None

    def previews(self, recipe: Recipe) -> list[Preview]:
        """The previews of all of the recipe's rows, so give it few."""
        recipe, parent = resolve_parent(recipe)
        request = recipe.model_dump(mode="json", include=TOKEN_KEYS)
        request["model"] = model_folder(model_of(recipe)) or model_of(recipe)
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


class TokenPreview:
    def __init__(self, draft: Draft, editor: Editor) -> None:
        self._draft = draft
        self.look: BackgroundTask[list[Preview]] = BackgroundTask(editor)
        self.box = widgets.HTML().add_class("ftm-indented")

    def refresh(self, seen: Peek | None) -> None:
        # Neither a mirror nor a model's own code is reached before a button is pressed.
        if seen and not any(map(self._draft.get, ("hub_endpoint", "trust_remote_code"))):
            self._ask(seen)
        else:
            self.look.forget()
        previews = self.look.answer
        show_if(self.box, self.look.is_busy or previews is not None)
        if previews:
            self.box.value = snippet("preview", previews[0])
        else:
            waiting, empty = (
                "Tokenizing the first rows…",
                "The first rows teach nothing. Plan says why.",
            )
            self.box.value = snippet("quiet", waiting if self.look.is_busy else empty)

    def _ask(self, seen: Peek) -> None:
        try:
            recipe = self._draft.read(*_KEYS)
        except RecipeError:
            return self.look.forget()
        name = ModelName.of(model_of(recipe))
        if name.base == AUTO or name.is_cheap or name.is_apart:  # which have no one way to read it
            return self.look.forget()
        first = Source(source=seen.records, columns=recipe.data[0].columns)
        first.name_after(recipe.data[0].label)
        sample = recipe.model_copy(update={"data": (first,)})
        question = self._draft.body(*_KEYS), id(seen)
        return self.look.ask(question, lambda: PREVIEWER.previews(sample))
