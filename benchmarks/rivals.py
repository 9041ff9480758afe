"""What a data scientist would train in place of `model: auto`: a `Trainer`, and SetFit.

Both get every training row. SetFit needs `pip install setfit`.
"""

import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers
from datasets import Dataset
from sklearn.metrics import accuracy_score, f1_score

from ftmagic.records.ladder import ENGLISH_EMBEDDER

HAS_BF16 = any(torch.cpu.get_capabilities().get(each) for each in ("avx512_bf16", "amx_bf16"))


@dataclass(frozen=True)
class Table:
    train: pd.DataFrame
    test: pd.DataFrame
    prompt: list[str]
    answer: str
    metric: str

    @classmethod
    def read(cls, folder: Path, train: str, test: str, *about: Any) -> "Table":
        def read(name: str) -> pd.DataFrame:
            is_csv = name.endswith(".csv")
            return pd.read_csv(folder / name) if is_csv else pd.read_json(folder / name, lines=True)

        return cls(read(train), read(test), *about)

    @property
    def labels(self) -> list[str]:
        return sorted(set(self.train[self.answer].explode()))

    def targets(self, answers: Any) -> Any:
        """As a network learns them."""
        if self.metric == "pearson":
            return np.array(answers, np.float32)
        labels = self.labels
        if self.metric == "micro_f1":
            return np.array([[each in row for each in labels] for row in answers], np.float32)
        return np.array([labels.index(each) for each in answers])

    def score(self, predicted: Any) -> float:
        """In points, on the test rows. The second of two labels is the positive one."""
        due = self.targets(self.test[self.answer])
        if self.metric == "pearson":
            return 100 * float(np.corrcoef(due, predicted)[0, 1])
        if self.metric == "accuracy":
            return 100 * float(accuracy_score(due, predicted))
        average = "binary" if self.metric == "f1" else "micro"
        return 100 * float(f1_score(due, predicted, average=average))


def by_a_trainer(
    table: Table, seed: int, rate: float, head_rate: float, epochs: int
) -> tuple[float, float]:
    """The score, and the seconds of `train()`."""
    transformers.set_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENGLISH_EMBEDDER)
    width = 1 if table.metric == "pearson" else len(table.labels)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        ENGLISH_EMBEDDER, num_labels=width
    )

    def tokenized(rows: pd.DataFrame) -> Dataset:
        tokens = tokenizer(*(rows[name].tolist() for name in table.prompt), truncation=True)
        return Dataset.from_dict({**tokens, "labels": table.targets(rows[table.answer]).tolist()})

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            learning_rate=rate,
            num_train_epochs=epochs,
            per_device_train_batch_size=32,
            per_device_eval_batch_size=64,
            warmup_steps=math.ceil(epochs * len(table.train) / 320),
            train_sampling_strategy="group_by_length",
            bf16=HAS_BF16,
            use_cpu=True,
            seed=seed,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            report_to=[],
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=tokenized(table.train), processing_class=tokenizer
        )
        groups = [{"params": model.bert.parameters()}]
        groups.append({"params": model.classifier.parameters(), "lr": head_rate})
        trainer.optimizer = torch.optim.AdamW(groups, rate, weight_decay=0, fused=True)
        seconds = trainer.train().metrics["train_runtime"]
        arguments.train_sampling_strategy = "random"  # which keeps the test rows in order
        logits = trainer.predict(tokenized(table.test)).predictions
    if table.metric == "micro_f1":  # at least one tag, as every row has
        return table.score((logits > 0) | (logits == logits.max(1, keepdims=True))), seconds
    return table.score(logits[:, 0] if width == 1 else logits.argmax(1)), seconds


def by_setfit(table: Table, seed: int, steps: int) -> float:
    """For labels of one text. Its default would take a step for each 16 pairs of all rows."""
    import setfit

    (column,) = table.prompt
    rows = {"text": table.train[column], "label": table.targets(table.train[table.answer])}
    model = setfit.SetFitModel.from_pretrained(ENGLISH_EMBEDDER, head_params={"C": 20})
    pairs_a_row = math.ceil(8 * steps / len(table.train))
    with tempfile.TemporaryDirectory() as folder:
        arguments = setfit.TrainingArguments(
            folder, num_iterations=pairs_a_row, max_steps=steps, seed=seed, save_strategy="no"
        )
        arguments.show_progress_bar, arguments.report_to = False, "none"
        setfit.Trainer(model, arguments, Dataset.from_dict(rows)).train()
    return table.score(model.predict(table.test[column].tolist(), as_numpy=True))
