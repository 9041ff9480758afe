"""Data sets on the Hub, fetched by a process of their own.

`datasets` reads the Hub's address once, at import, and draws progress bars. A fresh process
follows `hub_endpoint`, and leaves the notebook as it was.
"""

import json
import os
import subprocess
import sys
import tempfile

from ftmagic.data.cells import Unreadable
from ftmagic.data.table import Records, Table
from ftmagic.host.secrets import scrubbed
from ftmagic.host.subprocesses import child_environment
from ftmagic.records.errors import DataError


def read_hub(name: str, endpoint: str | None, table: Table) -> Records:
    options = table.options.model_dump(include={"config", "split", "limit"})
    request = json.dumps({"name": name, **options})
    command = [sys.executable, "-P", "-m", "ftmagic.data.readers.hub_process", request]
    environ, table.unit = child_environment(endpoint), "row"
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, env=environ, stdout=subprocess.PIPE, stderr=log) as process,
    ):
        try:
            assert process.stdout
            for number, line in enumerate(process.stdout):
                said = json.loads(line)
                if "cause" in said:
                    raise DataError(scrubbed(said["cause"], environ), said["fix"])
                if "end" in said:
                    return
                table.part = said["part"]
                fix = "ftmagic trains on text: choose other columns."
                others = {name: Unreadable(kind, fix) for name, kind in said["others"].items()}
                yield number, said["record"] | others
        finally:
            process.kill()
        log.seek(max(0, log.seek(0, os.SEEK_END) - 500))
        output = scrubbed(log.read().decode(errors="replace"), environ)
    raise DataError(f"Fetching `{name}` ended early: {output}", "Try again.")
