"""A Delta table in a folder, at its latest version."""

import os
from importlib.util import find_spec
from pathlib import Path

import pyarrow as pa

from ftmagic.data.readers.arrow import batch_records
from ftmagic.data.table import Records, Table
from ftmagic.messages import DataError


def is_delta(name: str) -> bool:
    return os.path.isdir(Path(name).expanduser() / "_delta_log")  # noqa: PTH112  # of any length


def read_delta(path: Path, table: Table) -> Records:
    """Through SQL, since deltalake's reader for pyarrow refuses deletion vectors."""
    if not find_spec("deltalake"):
        raise DataError(f"`{path}` is a Delta table.", "Run `%pip install deltalake` to read it.")
    import deltalake

    table.unit = "row"
    try:
        delta = deltalake.DeltaTable(path)
        table.part, names = f"version {delta.version()}", [f.name for f in delta.schema().fields]
        quoted = ('"' + name.replace('"', '""') + '"' for name in table.narrowed(names) or names)
        query = deltalake.QueryBuilder().register("rows", delta)
        # Read by several threads, the rows would come in another order each time.
        query.execute("SET datafusion.execution.target_partitions = 1").read_all()
        batches = pa.RecordBatchReader.from_stream(
            query.execute(f"SELECT {', '.join(quoted)} FROM rows")
        )
        yield from batch_records(batches, table)
    except (deltalake.exceptions.DeltaError, pa.ArrowException) as error:
        cause = f"The Delta table `{path}` cannot be read: {str(error).splitlines()[0][:300]}"
        raise DataError(cause, "Copy its whole folder again, or read it with Spark.") from None
