"""What the host has set that would have changed the run."""

from ftmagic.checks.registry import Findings, check, found
from ftmagic.records.facts import Host
from ftmagic.records.wording import code, listing


@check("stray-distributed-env")
def no_stray_launcher(host: Host) -> Findings:
    """Whether launcher variables would turn one process into a distributed job."""
    if not (stray := host.launcher_variables):
        yield found("ok", "No launcher variables are set.")
        return
    world_size = stray.get("WORLD_SIZE", "")
    if world_size.isdecimal() and int(world_size) > 1:
        effect = f"could wait forever for {world_size} processes to join"
    elif "LOCAL_RANK" in stray:
        effect = "would wrap the model in DDP, even on one GPU"
    else:
        effect = "could take settings from outside the recipe"
    yield found(
        "fixed",
        f"Hid {code(stray)} from the worker. Here a stock trainer {effect}.",
        evidence=" ".join(f"{name}={value}" for name, value in stray.items()),
    )


@check("mlflow-autologging")
def no_autologging(host: Host) -> Findings:
    """Whether MLflow autologging would wrap the trainer."""
    if not host.autologging:
        yield found("ok", "MLflow autologging is off.")
        return
    calls = ("mlflow.autolog()" if name == "mlflow" else name for name in host.autologging)
    yield found(
        "fixed",
        "Kept MLflow autologging away from the trainer. It stays on in this notebook.",
        evidence=f"on for {listing(calls)}",
    )
