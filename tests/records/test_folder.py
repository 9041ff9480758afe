import math
import random

import pytest

from ftmagic import FtmagicError
from ftmagic.records.event_files import EventReader, EventWriter
from ftmagic.records.events import Ended, Evaluated
from ftmagic.records.files import files_under, write_once
from ftmagic.records.folder import Attempt


def test_a_file_is_never_written_twice(tmp_path):
    write_once(tmp_path / "a", b"first")
    with pytest.raises(FileExistsError):
        write_once(tmp_path / "a", b"second")
    assert (tmp_path / "a").read_bytes() == b"first"


def test_a_segment_is_read_once_it_is_whole(tmp_path):
    attempt = Attempt(tmp_path)
    reader = EventReader(attempt)
    EventWriter(attempt).write([Evaluated(step=1, loss=2.0)])
    whole = attempt.segment(1).read_bytes()
    for length in range(len(whole)):
        attempt.segment(1).write_bytes(whole[:length])
        assert reader.read_new() == []
    attempt.segment(1).write_bytes(whole)
    assert reader.read_new() == [Evaluated(step=1, loss=2.0)]
    assert reader.read_new() == []


def test_a_segment_torn_by_a_kill_does_not_hide_the_ending(tmp_path):
    attempt = Attempt(tmp_path)
    write_once(attempt.segment(1), b'[{"kind": "held')
    EventWriter(attempt).write([Ended(status="failed")])
    assert EventReader(attempt).read_new() == [Ended(status="failed")]


def test_a_loss_of_nan_survives(tmp_path):
    attempt = Attempt(tmp_path)
    EventWriter(attempt).write([Evaluated(step=1, loss=math.nan)])
    assert math.isnan(EventReader(attempt).read_new()[0].loss)


@pytest.mark.parametrize(
    "content", [b'[{"kind": "new"}]', b'[{"kind": "step", "step": 1}]', b'[{"ki\0\0": 1}]', b"{}"]
)
def test_only_a_torn_segment_is_passed_over(tmp_path, content):
    attempt = Attempt(tmp_path)
    write_once(attempt.segment(1), content)
    EventWriter(attempt).write([Ended(status="failed")])
    with pytest.raises(FtmagicError, match=r"000001.json` is damaged, or a later ftmagic"):
        EventReader(attempt).read_new()
    attempt.segment(1).write_bytes(b'[{"kind": "st' + bytes(40))  # as a power cut leaves it
    assert EventReader(attempt).read_new() == [Ended(status="failed")]
    attempt.segment(1).unlink()
    EventWriter(attempt).write([Ended(status="stopped")])
    assert [each.status for each in EventReader(attempt).read_new()] == ["failed", "stopped"]


def test_archived_segments_read_the_same_at_any_moment(tmp_path):
    attempt, chance, heard = Attempt(tmp_path), random.Random(0), []
    writer, reader = EventWriter(attempt, archives=True), EventReader(attempt)
    events = [*(Evaluated(step=step) for step in range(620)), Ended(status="finished")]
    for event in events:
        writer.write([event])
        heard += reader.read_new() if chance.random() < 0.03 else ()
    assert heard + reader.read_new() == EventReader(attempt).read_new() == events
    assert len(files_under(tmp_path)) == 13
