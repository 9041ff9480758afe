"""Environment variables that would turn one process into a distributed job."""

from collections.abc import Mapping

# accelerate's `PartialState` and torch's `env://` rendezvous read these.
_LAUNCHER_NAMES = (
    "RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "LOCAL_WORLD_SIZE",
    "NODE_RANK", "GROUP_RANK", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS",
)  # fmt: skip
# `ACCELERATE_` also covers what an earlier `TrainingArguments` left behind, such as its precision.
_LAUNCHER_PREFIXES = (
    "ACCELERATE_", "FSDP_", "MV2_COMM_WORLD_", "OMPI_COMM_WORLD_", "PARALLELISM_CONFIG_",
    "TORCHELASTIC_",
)  # fmt: skip


def launcher_variables(environ: Mapping[str, str]) -> dict[str, str]:
    names = [name for name in _LAUNCHER_NAMES if name in environ]
    names += sorted(name for name in environ if name.startswith(_LAUNCHER_PREFIXES))
    return {name: environ[name] for name in names}


def visible_gpus(environ: Mapping[str, str]) -> list[str] | None:
    """The entries of `CUDA_VISIBLE_DEVICES`, or None where every GPU is visible."""
    if "CUDA_VISIBLE_DEVICES" not in environ:
        return None
    entries = [entry.strip() for entry in environ["CUDA_VISIBLE_DEVICES"].split(",")]
    # CUDA reads up to the first entry that names no device.
    end = next((i for i, entry in enumerate(entries) if entry in ("", "-1")), len(entries))
    return entries[:end]


def single_process(environ: Mapping[str, str]) -> dict[str, str]:
    """A copy in which a trainer sees no launcher, and one GPU at most."""
    stray = launcher_variables(environ)
    cleaned = {name: value for name, value in environ.items() if name not in stray}
    visible = visible_gpus(environ)
    cleaned["CUDA_VISIBLE_DEVICES"] = "0" if visible is None else "".join(visible[:1])
    return cleaned
