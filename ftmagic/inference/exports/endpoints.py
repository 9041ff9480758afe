"""The size of endpoint that an MLflow model needs."""

from ftmagic.records.wording import size

# Databricks' workload types on AWS, with the GB that each copy of the model gets.
_WORKLOAD_TYPES = {"CPU": 4, "GPU_SMALL": 16, "GPU_MEDIUM": 24}
_PROCESS_BYTES = 2**30
_WITH_A_BATCH = 1.2


def endpoint_for(weight_bytes: int) -> str:
    needed = round(_WITH_A_BATCH * weight_bytes) + _PROCESS_BYTES
    fitting = (name for name, gb in _WORKLOAD_TYPES.items() if needed <= gb * 10**9)
    least = f"`{name}` or larger" if (name := next(fitting, None)) else "a GPU of that size"
    return f"needs about {size(needed)} of memory; in Databricks Model Serving, take {least}"
