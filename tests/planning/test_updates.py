import random

import numpy as np

from ftmagic.planning.updates import Schedule, Splitter, heaviest_micro_batch


def cases(count=200):
    rng = random.Random(0)
    for _ in range(count):
        lengths = np.array([rng.randint(2, 90) for _ in range(rng.randint(1, 60))], np.int32)
        schedule = Schedule(len(lengths), rng.randint(1, 12), rng.randrange(2**32))
        yield lengths, schedule, Splitter(rng.randint(1, 400), rng.randint(1, 12))


def test_an_epoch_holds_every_row_once():
    for lengths, schedule, _ in cases():
        updates = list(schedule.epoch(1))
        assert sorted(row for rows in updates for row in rows) == list(range(len(lengths)))
        assert len(updates) == schedule.updates_per_epoch
        assert all(len(rows) == schedule.batch_size for rows in updates[:-1])


def test_the_order_is_fixed_for_good():
    # Stored runs resume by it.
    assert list(Schedule(6, 4, 42).updates(3)) == [[3, 5, 4, 0], [1, 2], [5, 0, 2, 1]]


def test_a_split_holds_every_row_once_and_keeps_to_its_limits():
    for lengths, _, splitter in cases():
        groups = splitter.split(lengths.tolist())
        assert sorted(row for group in groups for row in group) == list(range(len(lengths)))
        for group in groups:
            assert len(group) <= splitter.most_rows
            assert len(group) == 1 or len(group) * lengths[group].max() <= splitter.most_tokens


def test_no_micro_batch_of_the_run_is_heavier_than_the_trials():
    for lengths, schedule, splitter in cases():
        heaviest = heaviest_micro_batch(schedule, 9, splitter, lengths)
        met = [
            len(group) * lengths[rows][group].max()
            for rows in schedule.updates(9)
            for group in splitter.split(lengths[rows].tolist())
        ]
        assert len(heaviest) * lengths[heaviest].max() == max(met)
