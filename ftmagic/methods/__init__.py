"""A module for each method, whose `MethodTrainer` is an `UpdateTrainer`."""

from importlib import import_module

from ftmagic.engine.trainer import UpdateTrainer
from ftmagic.records.facts import MethodName


def trainer_class(method: MethodName) -> type[UpdateTrainer]:
    kind: type[UpdateTrainer] = import_module(f"{__name__}.{method}.trainer").MethodTrainer
    return kind
