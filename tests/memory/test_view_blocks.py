import itertools
import random

from nbsafeloader.memory.view_blocks import Footprint, plan_blocks


def addresses(view):
    for index in itertools.product(*map(range, view.shape)):
        first = view.start + sum(
            at * stride for at, stride in zip(index, view.strides, strict=True)
        )
        yield from range(first, first + view.itemsize)


def draw(chance):
    itemsize, shape = chance.choice([1, 2, 3, 8]), [chance.randint(1, 4) for _ in range(3)]
    strides = [chance.choice([0, itemsize, -itemsize, 48, 960, -960, 1920, 1001]) for _ in shape]
    start = 100_000 + chance.choice([0, 1, 8, 48, 952, 960, 5000])
    return Footprint(start, itemsize, tuple(shape), tuple(strides))


def test_bytes_meet_in_a_block_only_if_they_did_before():
    chance = random.Random(0)
    for _ in range(1000):
        views = {key: draw(chance) for key in range(chance.randint(1, 4))}
        moves = set()
        for number, block in enumerate(list(plan_blocks(views))):
            for key, place in block.views.items():
                for old, new in zip(addresses(views.pop(key)), addresses(place), strict=True):
                    assert 0 <= new < block.size
                    moves.add((old, (number, new)))
        assert not views and len(moves) == len(dict(moves)) == len({new for _, new in moves})
