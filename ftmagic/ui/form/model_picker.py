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
        suggested = suggest_models(host)
        options = {
            f"{each.model.partition('/')[2]} · {each.remark}": each.model for each in suggested
        }
        chosen = draft.text("model") or suggested[0].model
        if chosen in options.values():
            draft.set("model", None)
        else:
            chosen = _OTHER

        def choose(model: str) -> None:
            draft.override("model", model, model != _OTHER)

        choose(chosen)
        options["Another Hub id, folder or run…"] = _OTHER
        self._list = widgets.Dropdown(
            description="Model", options=list(options.items()), value=chosen
        )
        self._text = widgets.Text(
            description="Id or folder", placeholder="owner/name, a folder, or $run"
        )
        where = host.gpus[0] if host.gpus else "a machine without a CUDA GPU"
        self._help = {
            each.model: f"Suggested for {where}. {_TRIED[each.was_run]}" for each in suggested
        }
        self.row = Row(widgets.VBox([self._list, self._text]))
        editor.on_choice(self._list, choose)
        editor.on_text(self._text, partial(draft.text, "model"), partial(draft.type_in, "model"))

    def refresh(self) -> None:
        is_other = self._list.value == _OTHER
        show_if(self._text, is_other)
        self.row.help = self._help.get(self._list.value, "Any causal language model.")
