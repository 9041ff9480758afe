import random

from ftmagic.recipe.writing import Variable, read_values, write_values

PIECES = [
    *"ab 0.:#,-[]{}'\"\\\n\t$~%*&!|>@é漢\x00\x85\u2028",
    ": ",
    " #",
    "null",
    "on",
    "$x",
    "2e-4",
]


def random_value(rng, scalars, depth=0):
    def text():
        return "".join(rng.choices(PIECES, k=rng.randrange(5)))

    match rng.randrange(6 if depth < 2 else 4):
        case 4:
            return [random_value(rng, scalars, depth + 1) for _ in range(rng.randrange(3))]
        case 5:
            return {text(): random_value(rng, scalars, depth + 1) for _ in range(rng.randrange(3))}
        case 3:
            return rng.choice(scalars)
    return text()


def test_whatever_is_written_is_read_back():
    rng, anywhere = random.Random(0), [None, Variable("rows")]
    for _ in range(1000):
        values = {
            "system": random_value(rng, anywhere),
            "trainer": {"field": random_value(rng, [*anywhere, True, 7, 0.5, 1.0, 1e-9])},
            "output": random_value(rng, anywhere),
        }
        assert repr(read_values(write_values(values))) == repr(values)


def test_it_writes_as_people_do():
    text = "data: $rows\nsystem: |-\n  One.\n  Two.\nlora: {r: 8}\nlearning_rate: 2e-4\n"
    assert write_values(read_values(text)) == text
