"""`keep` and `patience`. Both follow from the evaluations so far, and so survive a resume."""

import shutil
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from ftmagic.engine.trainer import BaseTrainer
from ftmagic.records.events import ranked
from ftmagic.runs.worker.job import Job

# Without its usual ending, by which a server would take it for a part of the model.
_FILE = "best-weights"


class Keeper:
    def __init__(self, trainer: BaseTrainer, job: Job, resumed: Path | None) -> None:
        assert job.facts.scoring
        self._trainer, self._job, self._scoring = trainer, job, job.facts.scoring
        self._path = job.scratch / _FILE
        if resumed and (resumed / _FILE).exists():
            (resumed / _FILE).replace(self._path)

    def note_evaluation(self) -> bool:
        """Sets the weights aside if they are the best. Returns whether patience has run out."""
        state, trainer = self._job.state, self._trainer
        if not (points := ranked(state.held_out, self._scoring.metric)):
            return False
        step, best = trainer.state.global_step, points[0].step
        if best == step and self._scoring.keeps_best and trainer.setup.group.rank == 0:
            self._path.unlink(missing_ok=True)
            if step < trainer.state.max_steps:
                weights = {name: each.detach() for name, each in self._trained().items()}
                save_file(weights, self._path, {"step": str(step)})
        patience = self._job.recipe.patience
        return bool(patience and sum(each.step > best for each in points) >= patience)

    def add_to(self, checkpoint: Path) -> None:
        if self._path.exists():
            shutil.copyfile(self._path, checkpoint / _FILE)

    @torch.no_grad()
    def restore(self) -> int:
        """Returns the step of the weights that the model then has."""
        if not self._path.exists():
            return int(self._trainer.state.global_step)
        with safe_open(self._path, "pt") as best:
            for name, each in self._trained().items():
                each.copy_(best.get_tensor(name))
            return int(best.metadata()["step"])

    def _trained(self) -> dict[str, torch.nn.Parameter]:
        return {name: p for name, p in self._trainer.model.named_parameters() if p.requires_grad}
