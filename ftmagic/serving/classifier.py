"""A classifier: features of the prompt, and a linear head for labels, tags or a number."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file
from scipy.special import expit, softmax

from ftmagic.messages import Record
from ftmagic.serving.features import Features, Matrix
from ftmagic.serving.predictor import Example, Prediction, Predictor
from ftmagic.serving.task import Task

SETTINGS_FILE, _HEAD_FILE = "classifier.json", "head.safetensors"
_CHUNK_ROWS = 2048
NOT_FINITE = "The model's scores are not finite. Train it with `precision: fp32`."


@dataclass(frozen=True)
class Head:
    """A column of weights for each of the task's labels or tags, or one for a number."""

    weights: Any
    bias: Any
    bounds: tuple[float, float] = (0, 0)
    """The least and the greatest training answer, within which a predicted number is kept."""

    def logits(self, features: Matrix) -> Any:
        return np.asarray(features @ self.weights, np.float64) + self.bias

    def predictions(self, task: Task, logits: Any, every_label: bool = False) -> list[Prediction]:
        if task.kind == "number":
            digits = 4 - math.floor(math.log10(self.bounds[1] - self.bounds[0] or 1))
            found = [Prediction(f"{n:.15g}") for n in logits[:, 0].round(digits).clip(*self.bounds)]
        elif task.kind == "tags":
            labels = list(task.label_counts)
            found = [_tags(task, labels, row, every_label) for row in expit(logits)]
        else:
            labels = list(task.label_counts)
            found = [_label(labels, row, every_label) for row in softmax(logits, axis=1)]
        pairs = zip(found, np.isfinite(logits).all(1), strict=True)
        return [each if is_finite else Prediction(reason=NOT_FINITE) for each, is_finite in pairs]


def _label(labels: list[str], chances: Any, every_label: bool) -> Prediction:
    every = dict(zip(labels, chances.tolist(), strict=True)) if every_label else None
    return Prediction(labels[best := chances.argmax()], float(chances[best]), probabilities=every)


def _tags(task: Task, tags: list[str], chances: Any, every_label: bool) -> Prediction:
    fewest, most = task.tags_a_row
    chosen = np.argsort(-chances)[: np.clip((chances > 0.5).sum(), min(fewest, 1), most)]
    shown = {tags[n]: float(chances[n]) for n in (range(len(tags)) if every_label else chosen)}
    whole = float(chances[chosen].prod() * (1 - np.delete(chances, chosen)).prod())
    return Prediction(task.tag_style.write(tags[n] for n in chosen), whole, probabilities=shown)


class Settings(Record):
    task: Task
    features: str
    bounds: tuple[float, float]

    @classmethod
    def of(cls, folder: Path) -> "Settings":
        return cls.model_validate_json((folder / SETTINGS_FILE).read_bytes())


@dataclass
class Classifier(Predictor):
    task: Task
    features: Features
    head: Head
    with_probabilities: bool = False
    progress: Callable[[int, int], None] = lambda done, total: None

    @staticmethod
    def load_head(folder: Path) -> Head:
        return Head(**load_file(folder / _HEAD_FILE), bounds=Settings.of(folder).bounds)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.features.save(folder)
        arrays = {"weights": np.ascontiguousarray(self.head.weights), "bias": self.head.bias}
        save_file(arrays, folder / _HEAD_FILE)
        settings = Settings(task=self.task, features=self.features.kind, bounds=self.head.bounds)
        (folder / SETTINGS_FILE).write_text(settings.model_dump_json(), "utf-8")

    @property
    def baseline_name(self) -> str:
        return self.features.kind

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        asked, found = [each for each in examples if not each.problem], list[Prediction]()
        for start in range(0, len(asked), _CHUNK_ROWS):
            found += self._answers(asked[start : start + _CHUNK_ROWS])
            self.progress(len(found), len(asked))
        left = iter(found)
        return [Prediction(reason=it.problem) if it.problem else next(left) for it in examples]

    def _answers(self, examples: Sequence[Example]) -> list[Prediction]:
        features, cuts = self.features.of(examples)
        own = self.head.predictions(self.task, self.head.logits(features), self.with_probabilities)
        return [
            replace(each, reason=each.reason or cut) if cut else each
            for each, cut in zip(own, cuts, strict=True)
        ]

    def final_answer(self, text: str) -> str:
        return text
