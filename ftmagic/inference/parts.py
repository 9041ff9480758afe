"""Answers that are kept beside a file until it is whole, so that a kill loses one chunk at most.

Each is written once, as in a run's folder, and is named by what was asked of which weights.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path

from ftmagic.messages import FtmagicError
from ftmagic.records.files import Delivery, remove_folder, write_once
from ftmagic.serving.predictor import Example, Prediction


class Parts:
    def __init__(self, destination: Path, settings: object) -> None:
        self._delivery, self._settings = Delivery(destination.parent, destination.name), settings
        self._folder = destination.with_name(f"{destination.name}.ftmagic-parts")
        self.reused = 0
        if self._delivery.is_taken():
            message = f"`{destination}` exists, and `predict` overwrites nothing."
            raise FtmagicError(message, "Give a new file.", id="output-unwritable")

    def answers(
        self, examples: Sequence[Example], answer: Callable[[Sequence[Example]], list[Prediction]]
    ) -> list[Prediction]:
        asked = ascii((self._settings, examples)).encode()
        path = self._folder / f"{hashlib.sha256(asked).hexdigest()[:32]}.json"
        with suppress(FileNotFoundError, ValueError):
            kept = [Prediction(*each) for each in json.loads(path.read_bytes())]
            self.reused += len(kept)
            return kept
        path.unlink(missing_ok=True)  # which was cut short
        self._folder.mkdir(parents=True, exist_ok=True)  # before the work that it would lose
        answers = answer(examples)
        write_once(path, json.dumps(list(map(astuple, answers))).encode())
        return answers

    def deliver(self, staged: Path) -> None:
        """`staged` has the destination's name."""
        self._delivery.deliver(staged.parent)
        remove_folder(self._folder)
