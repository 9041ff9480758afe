"""Choosing the model: one that suits this machine, or any other."""

from functools import partial

import ipywidgets as widgets

from ftmagic.api.views.widgets import show_if
from ftmagic.preflight.planning.suggestions import suggest_models
from ftmagic.records.host import Host
from ftmagic.ui.form.draft import Draft
from ftmagic.ui.form.editor import Editor
from ftmagic.ui.form.fields import Row

_OTHER = ""
_TRIED = {
    True: "ftmagic has been run on this model.",
    False: "ftmagic is tested on a tiny copy of its family, not on this model.",
}


class ModelPicker:
    def __init__(self, draft: Draft, editor: Editor, host: Host) -> None:
        self._host, self._has_images = host, False
        options = self._options()
        chosen = draft.text("model") or next(iter(options.values()))
        if chosen in options.values():
            draft.set("model", None)
        else:
            chosen = _OTHER

        def choose(model: str) -> None:
            draft.override("model", model, model != _OTHER)

        choose(chosen)
        self._choose = choose
        self._list = widgets.Dropdown(
            description="Model", options=list(options.items()), value=chosen
        )
        self._text = widgets.Text(
            description="Id or folder", placeholder="owner/name, a folder, or $run"
        )

        self.row = Row(widgets.VBox([self._list, self._text]))
        editor.on_choice(self._list, choose)
        editor.on_text(self._text, partial(draft.text, "model"), partial(draft.type_in, "model"))

    def _options(self) -> dict[str, str]:
        host, suggested = self._host, suggest_models(self._host, sees=self._has_images)
        where = host.gpus[0] if host.gpus else "a machine without a CUDA GPU"
        self._help = {
            each.model: f"Suggested for {where}. {_TRIED[each.was_run]}" for each in suggested
        }
        named = {
            f"{each.model.partition('/')[2]} · {each.remark}": each.model for each in suggested
        }
        return named | {"Another Hub id, folder or run…": _OTHER}

    def refresh(self, has_images: bool) -> None:
        is_other = self._list.value == _OTHER
        if has_images != self._has_images:
            self._has_images = has_images
            self._list.options = list((options := self._options()).items())
            self._list.value = _OTHER if is_other else next(iter(options.values()))
            self._choose(self._list.value)
        show_if(self._text, is_other)
        self.row.help = self._help.get(self._list.value, "Any causal language model.")
