"""A run's worker in this process, where a benchmark can watch it."""

from ftmagic.runs import start
from ftmagic.training import worker
from ftmagic.training.journal import Journal


def work_here() -> None:
    start.start_worker = lambda attempt, *_: worker.work(Journal(attempt))
