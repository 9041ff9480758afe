"""A module for each method, whose `MethodTrainer` is an `UpdateTrainer`."""

from importlib import import_module

from ftmagic.records.facts import MethodName
from ftmagic.training.updating import UpdateTrainer


def trainer_class(method: MethodName) -> type[UpdateTrainer]:
    kind: type[UpdateTrainer] = import_module(f"{__name__}.{method}").MethodTrainer
    return kind
