"""What is known about the machine and the notebook service."""

from typing import Literal

from ftmagic.messages import Record

RuntimeName = Literal["databricks", "colab", "kaggle", "local"]


class Runtime(Record):
    name: RuntimeName
    variant: str | None = None
    version: str | None = None
    job: bool | None = None
    """Whether nobody is watching; None where the host does not say."""
    evidence: list[str] = []


class Host(Record):
    """What the kernel sees without importing torch."""

    runtime: Runtime
    python: str = ""
    system: str = ""
    cores: int = 0
    memory_bytes: int = 0
    gpus: list[str] = []
    gpu_bytes: int | None = None
    """The memory of the first GPU."""
    driver: str | None = None
    versions: dict[str, str | None] = {}
    """The libraries' versions, as on disk."""
    stale_imports: dict[str, str] = {}
    """Libraries that this process loaded in another version, with that version."""
    launcher: str | None = None
    """What started this process as one rank of a job."""
    launcher_variables: dict[str, str] = {}
    folklore_variables: list[str] = []
    process_group: int | None = None
    """The size of the live one."""
    autologging: list[str] = []
    """The MLflow integrations that are switched on."""
    hub_endpoint: str | None = None
    hub_endpoint_in_use: str | None = None
    """What `huggingface_hub` read when this process imported it."""
    cuda_bytes: int | None = None
    """What this process has reserved. None where it has not started CUDA."""
    pinned_bytes: int = 0
    """Tensors that only old tracebacks and cell outputs hold."""


class Storage(Record):
    """The folder that a run saves to."""

    path: str
    lasting: bool
    """Whether it outlives the host."""
    free_bytes: int | None
    """None on a mount, which reports a made-up figure."""
    refuses: str | None = None
    """The first of `write`, `append`, `seek` and `rename` that failed there."""
    largest_file: int | None = None
    needs_the_kernel: bool = False
    """Whether a process loses access to it once the kernel that started it has gone."""


class HubAccess(Record):
    endpoint: str
    offline: bool = False
    problem: str | None = None
    token: Literal["none", "accepted", "refused", "unverified"] = "none"


class Installation(Record):
    """What a fresh process found when it imported the stack and used it."""

    import_errors: dict[str, str] = {}
    torch_cuda: str | None = None
    product_error: float | None = None
    """The relative error of a 4-bit product. None where it could not be run."""
    product_failure: str | None = None
    cache: Storage | None = None
    hub: HubAccess | None = None
