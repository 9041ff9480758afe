"""What the host, or advice found on the web, has set around the trainer."""

from ftmagic.host.variables import FOLKLORE
from ftmagic.messages import code, listing
from ftmagic.preflight.checks.distribution import USE_A_GUARD
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.host import Host
from ftmagic.records.trainer import OwnTrainer


def autologged(integrations: list[str]) -> str:
    return "on for " + listing("mlflow.autolog()" if n == "mlflow" else n for n in integrations)


@check("mlflow-autologging", "recipe")
def autologging_is_kept_away(host: Host) -> Findings:
    """Whether MLflow autologging would wrap the trainer."""
    if host.autologging:
        message = "Kept MLflow autologging away from the trainer. It stays on in this notebook."
        yield found("fixed", message, evidence=autologged(host.autologging))
    else:
        yield found("ok", "MLflow autologging is off.")


@check("mlflow-autologging", "trainer", "host")
def no_autologging(host: Host) -> Findings:
    """Whether MLflow autologging would wrap the trainer."""
    if {"mlflow", "transformers"} & set(host.autologging):
        yield found(
            "warning",
            'MLflow autologging is on. It can log a trainer despite `report_to="none"`, and after '
            "a failure the next attempt logs into the same run.",
            USE_A_GUARD,
            evidence=autologged(host.autologging),
        )
    else:
        yield found("ok", "MLflow autologging leaves trainers alone.")


@check("train-wrapped")
def train_is_stock(trainer: OwnTrainer) -> Findings:
    """Whether something has taken the place of `Trainer.train`."""
    if staying := [each.name for each in trainer.wrappers if not each.can_be_bypassed]:
        yield found(
            "warning",
            f"`Trainer.train` is wrapped by {code(staying)}. That cannot be unwrapped safely, so "
            "it stays, and it ran around the trial step too.",
            "If it is not yours, restart the kernel without it, or train with `%%finetune`, whose "
            "worker has no patches.",
        )
    elif trainer.wrappers:
        hosts = listing(each.name for each in trainer.wrappers)
        yield found("ok", f"`Trainer.train` is wrapped only by {hosts}, which a guard bypasses.")
    else:
        yield found("ok", "`Trainer.train` is the stock one.")


@check("folklore-variables")
def no_folklore(host: Host) -> Findings:
    """Whether variables are set that advice on the web recommends, and that cure nothing."""
    if names := host.folklore_variables:
        yield found(
            "warning",
            f"Setting {code(names)} cures nothing.",
            "Remove what was copied from the same advice. `%finetune explain` gives an error's "
            "real cause.",
            evidence="; ".join(f"{name}: {FOLKLORE[name]}" for name in names),
        )
    else:
        yield found("ok", "No variable is set that only advice on the web believes in.")
