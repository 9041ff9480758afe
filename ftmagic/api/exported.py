"""What `run.export()` returns, and what it says."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ftmagic.api.views.note import Note
from ftmagic.api.views.panel import Verdict
from ftmagic.inference.exports.endpoints import endpoint_for
from ftmagic.inference.exports.outcome import Outcome
from ftmagic.records.errors import FtmagicError
from ftmagic.records.files import bytes_under
from ftmagic.records.wording import counted, listing, size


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
class ModelExport(Export, Outcome):
    uri: str | None = None
    """Where else it is: in MLflow, on the Hub, or by that name in Ollama."""
    _auto_class: str = "AutoModelForCausalLM"

    def _note(self) -> Note:
        total = self.path.stat().st_size if self.path.is_file() else bytes_under(self.path)
        rows = [("Run", f"`{self.run}`")]
        if self.format != "ollama":
            rows.append(("Path", f"`{self.path}` ({size(total)})"))
        if self.format == "hub" and self.uri:
            rows.append(("Hub", self.uri))
        if self.format.startswith("mlflow"):
            rows.append(("Endpoint", endpoint_for(total)))
        rows += self._measures()
        if self.uri or self.format not in ("hub", "ollama"):
            rows.append(("Load", f"`{self._loading()}`"))
        if not self.program:
            sentence = f"It is written. {self._why_untried}"
            return Note(Verdict("warning", "Not tried", sentence), rows=rows)
        tried = f"{self.same_answers} of {self.prompts} prompts get the trained model's answer"
        if self.ok:
            return Note(Verdict("ok", "Exported", f"In {self.program}, {tried}."), rows=rows)
        sentence = f"In {self.program}, {tried}. Test it before use."
        return Note(Verdict("warning", "Differs", sentence), rows=rows)

    def _measures(self) -> Iterator[tuple[str, str]]:
        if self.metric:
            ours, theirs = (
                f"{n:{'.0%' if self._is_share else '.1f'}}"
                for n in (self.score, self.trained_score)
            )
            rows = counted(self.rows, "evaluation row")
            yield "Score", f"`{self.metric}` is {ours} there and {theirs} as trained, on {rows}"
        if others := self.prompts - self.same_tokens:
            cause = "its template or its tokenizer differs"
            if self.format in ("gguf", "ollama"):
                cause += (
                    ". Ollama's converter knows few tokenizers, so put llama.cpp's "
                    "`convert_hf_to_gguf.py` on the `PATH` if it is not there"
                )
            yield "Tokens", f"{counted(others, 'prompt')} had others than in training: {cause}"
        elif self.prompts:
            yield "Tokens", "a bare question gets the prompt that was trained"
        if not math.isnan(self.logit_difference):
            moved = f"the tuning moved them by up to {self.adapter_effect:.2g}"
            yield "Logits", f"differ by at most {self.logit_difference:.2g}, where {moved}"
        if self.same_answers < self.prompts and self.format != "adapter":
            cause = (
                "can change where two tokens score almost alike, because the weights are rounded"
            )
            yield "Answers", f"{cause}. A LoRA run's `adapter` export is not"

    def _loading(self) -> str:
        place = repr(self.uri) if self.uri else "PATH"
        repository = "/".join(str(self.uri).split("/")[-2:])
        return {
            "adapter": "PeftModel.from_pretrained(base, PATH)",
            "merged": f"{self._auto_class}.from_pretrained(PATH)",
            "hub": f"{self._auto_class}.from_pretrained({repository!r})",
            "mlflow": f"mlflow.pyfunc.load_model({place})",
            "mlflow-chat": f"mlflow models serve -m {place}",
            "gguf": "llama-server -m PATH --temp 0",
            "ollama": f"ollama run {self.uri}",
        }[self.format]


class NotPublished(FtmagicError):
    """An export did not pass its trial, and went nowhere. `result` is what the trial found."""

    def __init__(self, result: ModelExport) -> None:
        place = {"hub": "pushed", "ollama": "left in Ollama"}.get(result.format, "logged in MLflow")
        found = "differs from the trained model" if result.program else "could not be tried"
        super().__init__(
            f"The export {found}, so it was not {place}.",
            f"To publish it all the same, pass `force=True`.\n{result!r}",
            id="export-unproven",
        )
        self.result = result
