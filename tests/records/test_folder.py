import math

import pytest

from ftmagic.records.events import Ended, HeldOut
from ftmagic.records.files import write_once
from ftmagic.records.folder import Attempt, EventReader, EventWriter


def test_a_file_is_never_written_twice(tmp_path):
    write_once(tmp_path / "a", b"first")
    with pytest.raises(FileExistsError):
        write_once(tmp_path / "a", b"second")
    assert (tmp_path / "a").read_bytes() == b"first"


def test_a_segment_is_read_once_it_is_whole(tmp_path):
    attempt = Attempt(tmp_path)
    reader = EventReader(attempt)
    EventWriter(attempt).write([HeldOut(step=1, loss=2.0)])
    whole = attempt.segment(1).read_bytes()
    for length in range(len(whole)):
        attempt.segment(1).write_bytes(whole[:length])
        assert reader.read_new() == []
    attempt.segment(1).write_bytes(whole)
    assert reader.read_new() == [HeldOut(step=1, loss=2.0)]
    assert reader.read_new() == []


def test_a_segment_torn_by_a_kill_does_not_hide_the_ending(tmp_path):
    attempt = Attempt(tmp_path)
    write_once(attempt.segment(1), b'[{"kind": "held')
    EventWriter(attempt).write([Ended(status="failed")])
    assert EventReader(attempt).read_new() == [Ended(status="failed")]


def test_a_loss_of_nan_survives(tmp_path):
    attempt = Attempt(tmp_path)
    EventWriter(attempt).write([HeldOut(step=1, loss=math.nan)])
    assert math.isnan(EventReader(attempt).read_new()[0].loss)
