"""Data sets on the Hub, fetched by a process of their own.

`datasets` reads the Hub's address once, at import, and draws progress bars. A fresh process
follows `hub_endpoint`, and leaves the notebook as it was.
"""

from contextlib import closing

from ftmagic.data.table import Records, Table
from ftmagic.host.helper import Helper, HelperDied, child_environment
from ftmagic.messages import DataError
from ftmagic.serving.cells import Unreadable


def read_hub(name: str, endpoint: str | None, table: Table) -> Records:
    options = table.options.model_dump(include={"config", "split", "limit"})
    table.unit = "row"
    no_text = Unreadable(
        "a value that is not text", "ftmagic trains on text: choose other columns."
    )
    with closing(Helper("ftmagic.data.readers.hub_process", child_environment(endpoint))) as helper:
        try:
            for number, (part, record, others) in enumerate(helper.ask(name=name, **options)):
                table.part = part
                yield number, record | dict.fromkeys(others, no_text)
        except HelperDied as death:
            raise DataError(f"Fetching `{name}` ended early. {death}", "Try again.") from None
