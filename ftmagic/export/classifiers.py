"""A classifier's exports: `merged`, `hub`, `onnx` and `mlflow`, each tried where it is to run."""

import json
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
import transformers

from ftmagic.data.examples import evaluation_examples, examples_of_run, some_of
from ftmagic.export.card import classifier_card
from ftmagic.export.folders import Hub
from ftmagic.export.format import Arguments, ModelFormat
from ftmagic.export.mlflow_model import (
    MlflowTable,
    predictions_in,
    quiet_mlflow,
    row_of,
    save_pyfunc,
)
from ftmagic.export.outcome import Outcome
from ftmagic.host.internals import without_progress_bars
from ftmagic.inference.evaluator import Evaluator
from ftmagic.inference.tuned_model import in_full_precision
from ftmagic.messages import FtmagicError
from ftmagic.models.libraries import from_pretrained, silenced
from ftmagic.models.saving import edited
from ftmagic.models.sequence_classifier import as_sequence_classifier
from ftmagic.recipe.derived import method_of, model_of
from ftmagic.records.files import bytes_under, copy_once
from ftmagic.records.ladder import ModelName
from ftmagic.runs.held_model import held_model
from ftmagic.runs.watch import Watch
from ftmagic.serving.classifier import Classifier
from ftmagic.serving.encoder import Encoder, pooled_states
from ftmagic.serving.predictor import Example, Prediction, Recorded
from ftmagic.serving.task import number_in, tags_in

Ask = Callable[[Sequence[Example]], list[Prediction]]

_ROWS_TRIED, _ROUNDING = 200, 0.02


class ClassifierFormat(ModelFormat):
    constrains, rounds_weights = True, False
    program: ClassVar[str]

    def __init__(self, run: Watch, arguments: Arguments) -> None:
        super().__init__(run, arguments)
        name = ModelName.of(model_of(run.recipe))
        if run.task.fields and not self.has_columns:
            message = "This format holds a model with one answer a row, and this run fills records."
            raise FtmagicError(message, "Export `mlflow`.")
        if not self.has_columns and (name.is_linear or name.is_apart):
            raise FtmagicError(
                f"This format holds an encoder that reads a row at once, and `{name}` is none.",
                "Export `mlflow`. Or name such an encoder as the `model`.",
            )

    def needed_bytes(self) -> int:
        return bytes_under(self.run.adapter())

    def written(self, folder: Path) -> Ask:
        """Write the export, and give what asks it as a user would."""
        raise NotImplementedError

    def write_and_try(self, folder: Path) -> Outcome:
        run, task = self.run, self.run.task
        every = evaluation_examples(run.folder, run.facts, method_of(run.recipe).rows)
        scored = [it for it in every if task.as_trained(it.reference) is not None]
        rows = some_of(scored, _ROWS_TRIED) or examples_of_run(run.folder, run.facts, 8)[0]
        rows = [each for each in rows if self.can_be_asked(each) and not each.problem]
        with held_model(run).predictor(task) as predictor:
            ours = predictor.predict(rows)
        with without_progress_bars():
            theirs = self.written(folder)(rows)
        (folder / "README.md").write_text(classifier_card(self), encoding="utf-8")
        outcome = Outcome(
            program=self.program,
            prompts=len(rows),
            same_answers=sum(map(self._are_alike, ours, theirs)),
            same_tokens=len(rows),
            adapter_effect=math.nan,
        )
        if not (scored and rows):
            return outcome
        evaluator = Evaluator.of(task, rows, Recorded([]))
        trained, there = (evaluator.main_score(Recorded(each)) for each in (ours, theirs))
        scores = {"score": there, "trained_score": trained, "rows": len(rows)}
        outcome = replace(outcome, other_decisions=self.gate.disagreements(rows, ours, theirs))
        return replace(outcome, metric=next(iter(evaluator.metrics)), **scores)  # type: ignore[arg-type]

    def _are_alike(self, first: Prediction, second: Prediction) -> bool:
        task, texts = self.run.task, (first.text or "", second.text or "")
        if task.kind == "number":
            low, high = Classifier.load_head(self.run.adapter()).bounds
            ours, theirs = (math.nan if (n := number_in(it)) is None else n for it in texts)
            return abs(ours - theirs) <= _ROUNDING * (high - low)
        if task.kind == "tags":
            return len({frozenset(tags_in(it, task.tag_style.separator)) for it in texts}) == 1
        return texts[0] == texts[1]

    def _saved(self, folder: Path) -> tuple[Classifier, Encoder]:
        """The run's model in fp32, whose tokenizer is then in the folder with its limit."""
        classifier = in_full_precision(self.run.adapter(), self.run.recipe)
        encoder = classifier.features
        assert isinstance(encoder, Encoder)
        encoder.tokenizer.save_pretrained(folder)
        with edited(folder / "tokenizer_config.json") as config:
            config |= {"model_max_length": encoder.reading.max_length, "split_special_tokens": True}
        return classifier, encoder


class Merged(ClassifierFormat):
    program, usage = "a transformers pipeline", "`pipeline('text-classification', PATH)`"

    def written(self, folder: Path) -> Ask:
        (classifier, encoder), trusts = self._saved(folder), self.run.recipe.trust_remote_code
        as_sequence_classifier(classifier, trusts).save_pretrained(folder)
        with silenced("transformers.pipelines.base"):
            model = from_pretrained(transformers.AutoModelForSequenceClassification, folder, trusts)
            pipeline = transformers.pipeline(
                "text-classification", model, tokenizer=str(folder), trust_remote_code=trusts
            )

        def ask(rows: Sequence[Example]) -> list[Prediction]:
            inputs = (encoder.reading.inputs(row)[0] for row in rows)
            asked = [
                it if isinstance(it, str) else {"text": it[0], "text_pair": it[1]} for it in inputs
            ]
            found = pipeline(asked, top_k=None, function_to_apply="none", truncation=True)
            scores = ({each["label"]: each["score"] for each in row} for row in found)
            logits = np.array([[row[name] for name in model.config.label2id] for row in scores])
            return classifier.head.predictions(classifier.task, logits)

        return ask

    def loading(self, uri: str | None) -> str | None:
        place = repr("/".join(uri.split("/")[-2:])) if uri else "PATH"
        return f"transformers.pipeline('text-classification', {place}, truncation=True)"


class ClassifierHub(Merged, Hub):
    def loading(self, uri: str | None) -> str | None:
        return uri and super().loading(uri)


@dataclass(eq=False)
class _Network(torch.nn.Module):
    classifier: Classifier
    encoder: Encoder

    def __post_init__(self) -> None:
        super().__init__()
        self.body, head = self.encoder.body, self.classifier.head
        self.head = torch.nn.Linear(*head.weights.shape)
        self.head.weight.data = torch.as_tensor(head.weights).T.contiguous()
        self.head.bias.data = torch.as_tensor(head.bias).float()

    def forward(self, inputs: dict[str, torch.Tensor]) -> Any:
        return self.head(pooled_states(self.body, self.encoder.reading.pooling, **inputs))


class Onnx(ClassifierFormat):
    program, library, is_quantized = "ONNX Runtime", "onnx", True
    usage = (
        "`onnxruntime.InferenceSession('model.onnx')` takes the tokenizer's output, and gives "
        "`logits` in the order of `id2label` in `config.json`"
    )

    def __init__(self, run: Watch, arguments: Arguments) -> None:
        super().__init__(run, arguments)
        if arguments.quantization not in (None, "int8"):
            message = f"`onnx` cannot be quantized to `{arguments.quantization}`."
            raise FtmagicError(message, 'Pass `quantization="int8"`, or leave it out.')
        if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
            fix = "Run `%pip install onnx onnxruntime onnxscript`."
            raise FtmagicError("The ONNX libraries are not installed.", fix)

    def written(self, folder: Path) -> Ask:
        import onnxruntime

        (classifier, encoder), path = self._saved(folder), folder / "model.onnx"
        probes = [Example("a b c d e f g h"), Example("a"), Example("a b")]
        inputs = encoder.collated([row[0] for row in encoder.tokens(probes)])
        shape = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(StringIO()),
            silenced("torch.onnx._internal.exporter._registration"),  # which misses torchvision
        ):
            torch.onnx.export(
                _Network(classifier, encoder).eval(),
                (),
                path,
                kwargs={"inputs": inputs},
                input_names=list(inputs),
                output_names=["logits"],
                dynamic_shapes={"inputs": dict.fromkeys(inputs, shape)},
                dynamo=True,
                external_data=False,
            )
        if self.arguments.quantization:
            _quantize(path)
        task = classifier.task
        names = [*task.answer_columns, "number"][:1] if task.kind == "number" else task.label_counts
        config = encoder.body.config.to_diff_dict() | {"id2label": dict(enumerate(names))}
        (folder / "config.json").write_text(json.dumps(config, indent=1), "utf-8")
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=self.run.recipe.trust_remote_code
        )

        def ask(rows: Sequence[Example]) -> list[Prediction]:
            logits = []
            for start in range(0, len(rows), 8):
                texts = [encoder.reading.inputs(row)[0] for row in rows[start : start + 8]]
                given = tokenizer(texts, padding=True, truncation=True, return_tensors="np")
                logits += list(session.run(None, {name: given[name] for name in inputs})[0])
            return classifier.head.predictions(task, np.array(logits))

        return ask

    def loading(self, uri: str | None) -> str:
        return "onnxruntime.InferenceSession(PATH / 'model.onnx')"


def _quantize(path: Path) -> None:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load(path)
    del model.graph.value_info[:]  # the quantizer infers the shapes anew, and refuses these
    with silenced("root"):
        quantize_dynamic(model, path, op_types_to_quantize=["MatMul"], per_channel=True)


class ClassifierMlflow(ClassifierFormat, MlflowTable):
    program = "mlflow.pyfunc"

    def written(self, folder: Path) -> Ask:
        import mlflow

        run, is_linear = self.run, self.run.facts.model.kind == "linear"
        copy_once(run.adapter(), model := folder.with_name("model"))
        save_pyfunc(
            folder,
            "mlflow_tables:ClassifierModel",
            {"model": model},
            self.gate,
            ["scikit-learn", "llguidance", *([] if is_linear else ["torch", "transformers"])],
            ["safetensors"],
            signature=self.signature(),
            model_config={"trust_remote_code": run.recipe.trust_remote_code},
        )
        with quiet_mlflow():
            loaded = mlflow.pyfunc.load_model(str(folder))

        def ask(rows: Sequence[Example]) -> list[Prediction]:
            table = pd.DataFrame([row_of(run.task, row) for row in rows], dtype=object)
            answers, inner = loaded.predict(table), loaded.unwrap_python_model()
            inner.model = None  # MLflow keeps it in a global
            return predictions_in(answers, inner)

        return ask
