"""A run's worker in this process, where a benchmark can watch it."""

from ftmagic.runs import start
from ftmagic.runs.worker import flow
from ftmagic.runs.worker.job import Job


def work_here() -> None:
    start.start_worker = lambda attempt, *_: flow.work(Job(attempt))
