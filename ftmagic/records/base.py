"""The base of everything that is stored in a run folder."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """An immutable value that survives JSON, a loss of NaN included."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings", protected_namespaces=())
