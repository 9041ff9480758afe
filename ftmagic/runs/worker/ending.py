"""An attempt's last word, and clearing up after it."""

import shutil

from ftmagic.host.scratch import put_away
from ftmagic.records.checkpoints import checkpoints_of
from ftmagic.records.events import Ended
from ftmagic.records.findings import Finding
from ftmagic.runs.worker.journal import Journal
from ftmagic.runs.worker.resuming import newest_whole

_CUT_OFF = Finding(
    id="output-lost",
    level="warning",
    message="The worker lost access to the run's folder, as it does on Databricks when its kernel "
    "ends. It stopped, and saved its work to local disk, from where that has now been copied.",
    fix="Run the cell again to resume.",
)


def close(journal: Journal, ended: Ended) -> None:
    if not journal.has_its_folder:  # writing would bring it back, or mix with a new run's
        shutil.rmtree(journal.scratch, ignore_errors=True)
        return
    run = journal.attempt.run
    if journal.is_cut_off and ended.status == "stopped":
        ended = ended.model_copy(update={"failures": [_CUT_OFF]})
    if not ended.adapter and (whole := newest_whole(journal)[0]):
        ended = ended.model_copy(update={"adapter": whole.path.relative_to(run.path).as_posix()})
    put_away(journal.scratch, journal.attempt.log)
    journal.end(ended)
    for each in checkpoints_of(run) if ended.status == "finished" else ():
        each.remove()
