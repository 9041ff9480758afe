"""An attempt's last word, and clearing up after it."""

import shutil

from ftmagic.host.scratch import put_away
from ftmagic.records.checkpoints import checkpoints_of
from ftmagic.records.events import Ended
from ftmagic.training.journal import Journal
from ftmagic.training.resuming import newest_whole


def close(journal: Journal, ended: Ended) -> None:
    run = journal.attempt.run
    if not journal.has_its_folder:  # writing would bring it back, or mix with a new run's
        shutil.rmtree(journal.scratch, ignore_errors=True)
        return
    if not ended.adapter and (whole := newest_whole(journal)[0]):
        ended = ended.model_copy(update={"adapter": whole.path.relative_to(run.path).as_posix()})
    put_away(journal.scratch, journal.attempt.log)
    journal.end(ended)
    for each in checkpoints_of(run) if ended.status == "finished" else ():
        each.remove()
