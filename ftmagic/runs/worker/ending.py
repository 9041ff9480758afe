"""An attempt's last word, and clearing up after it."""

import json
import shutil
import time
from contextlib import suppress

from ftmagic.host.scratch import keep_log_and_clean_up
from ftmagic.messages import Finding
from ftmagic.preflight.checks.watchdog import notices
from ftmagic.records.checkpoints import checkpoints_of
from ftmagic.records.events import Ended
from ftmagic.records.files import write_once
from ftmagic.records.report import report_dict
from ftmagic.runs.worker.job import Job
from ftmagic.runs.worker.resuming import newest_whole

_CUT_OFF = Finding(
    id="output-lost",
    level="warning",
    message="The worker lost access to the run's folder, as it does on Databricks when its kernel "
    "ends. It stopped, and saved its work to local disk, from where that has now been copied.",
    fix="Run the cell again to resume.",
)


def close(job: Job, ended: Ended) -> None:
    if not job.storage.has_its_folder:  # writing would bring it back, or mix with a new run's
        shutil.rmtree(job.scratch, ignore_errors=True)
        return
    run = job.storage.attempt.run
    if job.storage.is_cut_off and ended.status == "stopped":
        ended = ended.model_copy(update={"failures": [_CUT_OFF]})
    if not ended.adapter and (whole := newest_whole(job)[0]):
        ended = ended.model_copy(update={"adapter": whole.path.relative_to(run.path).as_posix()})
    keep_log_and_clean_up(job.scratch, job.storage.attempt.log)
    job.state.apply(ended)
    job.state.notices = notices(job.state, time.time())
    with suppress(OSError):  # on a full disk, the last event matters more
        report = json.dumps(report_dict(job.state), indent=1)
        write_once(job.storage.attempt.report, report.encode())
    job.events.end(ended)
    for each in checkpoints_of(run) if ended.status == "finished" else ():
        each.remove()
