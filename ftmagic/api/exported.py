"""What `run.export()` returns, and what it says."""

from dataclasses import dataclass
from pathlib import Path

from ftmagic.api.views.note import Note
from ftmagic.api.views.panel import Verdict
from ftmagic.records.files import files_under
from ftmagic.records.wording import listing, size


@dataclass(frozen=True, repr=False)
class Export:
    """It can stand wherever a path can."""

    run: str
    format: str
    path: Path

    def _note(self) -> Note:
        raise NotImplementedError

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return repr(self._note())

    def _repr_html_(self) -> str:
        return self._note()._repr_html_()


@dataclass(frozen=True, repr=False)
class ScriptExport(Export):
    """Its `path` is the script's."""

    differences: tuple[str, ...]
    """Why its losses may stray from the run's by more than 1e-4."""

    def _note(self) -> Note:
        rows = [("Run", f"`{self.run}`"), ("Start", f"`python {self.path}`")]
        sentence = "It has the run's rows, order and settings, and compares its losses as it ends."
        if self.differences:
            rows.append(("Losses", f"close, and not the same, because {listing(self.differences)}"))
        return Note(Verdict("ok", "Exported", sentence), rows=rows)


@dataclass(frozen=True, repr=False)
class ModelExport(Export):
    prompts: int
    same_answers: int
    logit_difference: float
    """The largest, between the export as it loads and the trained model."""
    adapter_effect: float
    """The same measure between the trained model and its base, for scale."""
    uri: str | None = None
    """For an MLflow model that was logged or registered."""
    _auto_class: str = "AutoModelForCausalLM"

    def _note(self) -> Note:
        is_faithful = self.logit_difference <= self.adapter_effect / 2 and self.same_answers
        tried = f"{self.same_answers} of {self.prompts} prompts get the trained model's answer"
        logits = (
            f"differ by at most {self.logit_difference:.2g}, where the tuning moved them by up to "
            f"{self.adapter_effect:.2g}"
        )
        loading = {
            "adapter": "PeftModel.from_pretrained(base, PATH)",
            "merged": f"{self._auto_class}.from_pretrained(PATH)",
            "mlflow": f"mlflow.pyfunc.load_model({self.uri!r})"
            if self.uri
            else "mlflow.pyfunc.load_model(PATH)",
        }
        total = size(sum(path.stat().st_size for path in files_under(self.path)))
        rows = [
            ("Run", f"`{self.run}`"),
            ("Path", f"`{self.path}` ({total})"),
            ("Logits", logits),
            ("Load", f"`{loading[self.format]}`"),
        ]
        if self.same_answers < self.prompts and self.format != "adapter":
            cause = (
                "can change where two tokens score almost alike, because the weights are "
                "rounded to 16 bits. A LoRA run's `adapter` export is not rounded"
            )
            rows.insert(-1, ("Answers", cause))
        if is_faithful:
            return Note(Verdict("ok", "Exported", f"Loaded again, {tried}."), rows=rows)
        return Note(
            Verdict("warning", "Differs", f"Loaded again, {tried}. Test it before use."), rows=rows
        )
