import random

import numpy as np

from ftmagic.engine.schedule import MicroBatcher, Schedule, heavy_updates, shape_of
from ftmagic.records.costs import StepShape


def cases(count=200):
    rng = random.Random(0)
    for _ in range(count):
        lengths = np.array([rng.randint(2, 90) for _ in range(rng.randint(1, 60))], np.int32)
        schedule = Schedule(len(lengths), rng.randint(1, 12), rng.randrange(2**32))
        yield (
            lengths,
            schedule,
            MicroBatcher(rng.randint(1, 400), rng.randint(1, 12), rng.random() < 0.5),
        )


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
    for lengths, schedule, batcher in cases():
        prefix, has_groups = int(lengths.min()) - 1, batcher.packs and schedule.seed % 2
        starts = [(row % 3, prefix // (1 + row % 3)) for row in range(len(lengths) * has_groups)]
        step = StepShape(lengths=lengths.tolist(), trained=[], prefix=prefix, groups=starts)
        groups = batcher.split(step)
        assert sorted(row for group in groups for row in group) == list(range(len(lengths)))
        for group in groups:
            assert len(group) <= batcher.most_rows
            assert len(group) == 1 or batcher.tokens(step, group) <= batcher.most_tokens


def test_the_sampled_steps_hold_the_heaviest_and_the_longest_row():
    for lengths, schedule, _ in cases():
        met = [lengths[rows] for rows in schedule.updates(9)]
        sampled = [lengths[rows] for rows in heavy_updates(schedule, 9, lengths)]
        for measure in (sum, max):
            assert max(map(measure, sampled)) == max(map(measure, met))


def test_a_shared_prefix_is_alike_in_all_rows_and_predicts_no_label():
    rng, shared = random.Random(0), 0
    for _ in range(500):
        rows = []
        for _ in range(rng.randint(1, 4)):
            ids = [0] * rng.randrange(9) + rng.choices([0, 1], k=rng.randint(2, 5))
            start = rng.randint(1, len(ids) - 1)
            rows.append({"input_ids": ids, "labels": [-100] * start + ids[start:]})
        prefix = shape_of(rows).prefix
        shared += prefix
        for row in rows:
            assert row["input_ids"][:prefix] == rows[0]["input_ids"][:prefix]
            assert set(row["labels"][: prefix + 1]) == {-100}
    assert shared > 100
