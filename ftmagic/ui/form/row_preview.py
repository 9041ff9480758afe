"""The first row as the model will get it. Its tokens and images come from a helper process."""

import threading

import ipywidgets as widgets

from ftmagic.api.views.rendering import snippet
from ftmagic.api.views.widgets import show_if
from ftmagic.data.guessing import Peek
from ftmagic.data.snapshot import SourceRows
from ftmagic.host.helper import Helper, HelperDied, child_environment
from ftmagic.messages import FtmagicError, RecipeError, shortened
from ftmagic.preflight.planning.ladder import decoders_for
from ftmagic.recipe.derived import model_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.recipe.sources import Source
from ftmagic.records.checkpoints import model_folder
from ftmagic.records.data import FirstRows, Piece, Preview
from ftmagic.records.facts import Device
from ftmagic.records.host import Host
from ftmagic.records.ladder import AUTO, ModelName
from ftmagic.runs.stages import tokenizer_changes_of
from ftmagic.runs.start import resolve_parent
from ftmagic.runs.user_code import template_on_disk
from ftmagic.serving.turns import PLACE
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
    "image_size",
}
"""Beside the rows, the only keys that decide the tokens."""

_KEYS = (*sorted(TOKEN_KEYS), "data", "columns", "rewards", "batch_size", "trainer")
_KEYS += ("teacher", "labels")
_IMAGE_ROWS, _LONGEST_TURN = 4, 400


class Previewer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._helper: Helper | None = None
        self._has_torch = False
        """A helper that starts without images hides torch, which an image processor needs."""

    def previews(self, recipe: Recipe) -> FirstRows:
        """The previews of all of the recipe's rows, so give it few."""
        recipe, parent = resolve_parent(recipe)
        request = recipe.model_dump(mode="json", include=TOKEN_KEYS)
        request["model"] = model_folder(model_of(recipe)) or model_of(recipe)
        request["chat_template"] = str(template_on_disk(recipe) or recipe.chat_template)
        request["earlier"] = tokenizer_changes_of(parent).model_dump() if parent else {}
        request["data"] = [row for _, row in SourceRows(recipe.data[0], recipe)]
        turns = (turn for row in request["data"] for turn in row.get("messages", ()))
        for turn in (with_images := [turn for turn in turns if "images" in turn]):
            turn["images"] = [each.inline for each in turn["images"]]
        request["has_images"] = has_images = bool(with_images)
        with self._lock:
            environ, helper = child_environment(None), self._helper
            is_unfit = has_images and not self._has_torch
            if (
                not helper
                or helper.process.poll() is not None
                or helper.environ != environ
                or is_unfit
            ):
                self.close()
                self._has_torch = has_images
                helper = self._helper = Helper("ftmagic.runs.previewer", environ, stays=True)
            try:
                (reply,) = helper.ask(**request)
                return FirstRows(**reply)
            except HelperDied:
                raise FtmagicError("These rows could not be tokenized.", "Plan says why.") from None

    def close(self) -> None:
        if helper := self._helper:
            self._helper = None
            helper.close()


PREVIEWER = Previewer()


class RowPreview:
    def __init__(self, draft: Draft, editor: Editor, host: Host) -> None:
        self._draft, self._host = draft, host
        self.look: BackgroundTask[FirstRows] = BackgroundTask(editor)
        self.box = widgets.HTML().add_class("ftm-indented")

    def refresh(self, seen: Peek | None, has_images: bool) -> None:
        # Neither a mirror nor a model's own code is reached before a button is pressed.
        if seen and not any(map(self._draft.get, ("hub_endpoint", "trust_remote_code"))):
            self._ask(seen, has_images)
        else:
            self.look.forget()
        shown = self.look.answer
        show_if(self.box, self.look.is_busy or shown)
        if shown and shown.previews:
            self.box.value = snippet("preview", shown.previews[0], shown.thumbnails)
        elif self.look.is_busy:
            self.box.value = snippet("quiet", "Preparing the first rows…")
        else:
            self.box.value = snippet("quiet", "The first rows teach nothing. Plan says why.")

    def _ask(self, seen: Peek, has_images: bool) -> None:
        try:
            recipe = self._draft.read(*_KEYS)
        except RecipeError:
            return self.look.forget()
        records = seen.records[:_IMAGE_ROWS] if has_images else seen.records
        first = Source(source=records, columns=recipe.data[0].columns)
        first.name_after(recipe.data[0].label)
        recipe, name = recipe.model_copy(update={"data": (first,)}), ModelName.of(model_of(recipe))
        question = self._draft.body(*_KEYS), id(seen)
        if name.base == AUTO and has_images:
            recipe = recipe.model_copy(update={"model": self._vision_model(recipe)})
        elif name.base == AUTO or name.is_cheap or name.is_apart:  # which have no tokens to show
            return self.look.ask(question, lambda: _as_text(recipe))
        work = _as_text if recipe.teacher else PREVIEWER.previews
        return self.look.ask(question, lambda: work(recipe))

    def _vision_model(self, recipe: Recipe) -> str:
        """The one that `model: auto` would take here."""
        memory = self._host.gpu_bytes or 0
        room = {"total_bytes": memory, "free_bytes": memory}
        device = Device(kind="cuda" if memory else "cpu", name="", **room)
        return decoders_for(recipe, device, has_images=True)[0]


def _as_text(recipe: Recipe) -> FirstRows:
    """The first row's turns, with the answers marked."""
    place, row = next(iter(SourceRows(recipe.data[0], recipe)))
    turns = [*row.get("messages", ()), *row.get("chosen", ())]
    said = [(turn["content"], turn["role"] == "assistant") for turn in turns]
    pieces = [
        Piece(text=text, trained=is_answer and text != "\n", special=False)
        for content, is_answer in said or [(row["text"], True)]
        if content
        for text in ("\n", shortened(content.replace(PLACE, "[image] "), _LONGEST_TURN))
    ]
    return FirstRows(previews=[Preview(origin=place, tokens=0, cut_tokens=0, pieces=pieces[1:])])
