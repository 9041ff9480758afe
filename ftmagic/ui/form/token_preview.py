"""The first row as the model will see it, kept up with the form."""

import ipywidgets as widgets

from ftmagic.api.views.rendering import snippet
from ftmagic.api.views.widgets import show_if
from ftmagic.data.peek import Peek
from ftmagic.messages import RecipeError
from ftmagic.recipe.sources import Source
from ftmagic.records.data import Preview
from ftmagic.runs.previews import PREVIEWER, TOKEN_KEYS
from ftmagic.ui.form.background import BackgroundTask
from ftmagic.ui.form.draft import Draft
from ftmagic.ui.form.editor import Editor

_KEYS = (*sorted(TOKEN_KEYS), "data", "columns", "rewards", "batch_size", "trainer")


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
        first = Source(source=seen.records, columns=recipe.data[0].columns)
        first.name_after(recipe.data[0].label)
        sample = recipe.model_copy(update={"data": (first,)})
        question = self._draft.body(*_KEYS), id(seen)
        return self.look.ask(question, lambda: PREVIEWER.previews(sample))
