import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from mmvto_fast.model.synthetic import random_batch
from mmvto_fast.training import draws
from mmvto_fast.training.loader import micro_batch_positions
from mmvto_fast.training.ranks import Ranks

SEEDS = st.integers(0, 2**70)


def drawn(seed, step, positions, batch_size):
    images, conditions = random_batch([3] * len(positions), (4, 2))
    return (
        draws.times(seed, step, positions, batch_size),
        draws.noise(seed, step, positions, images),
        draws.dropped(seed, step, positions, conditions, 0.5).present,
        draws.hidden_answers(seed, step, positions, torch.ones_like(conditions.layout), 0.6),
    )


@given(SEEDS, st.integers(1, 10**6), st.integers(1, 4), st.integers(1, 40), st.integers(1, 50))
def test_draws_do_not_depend_on_how_the_batch_is_split(seed, step, ranks, share, micro_batch):
    batch_size = ranks * share
    parts = [
        positions
        for index in range(ranks)
        for positions in micro_batch_positions(batch_size, micro_batch, Ranks(torch.device("cpu"), index, ranks))
    ]
    assert [position for positions in parts for position in positions] == list(range(batch_size))
    pieces = zip(*(drawn(seed, step, positions, batch_size) for positions in parts), strict=True)
    for piecewise, at_once in zip(pieces, drawn(seed, step, range(batch_size), batch_size), strict=True):
        assert torch.equal(torch.cat(piecewise), at_once)


def test_draws_differ_between_seeds_steps_and_positions_and_have_their_distributions():
    t, noise, present, known = drawn(0, 1, range(1000), 1000)
    for other in (drawn(1, 1, range(1000), 1000), drawn(0, 2, range(1000), 1000)):
        assert not any(map(torch.equal, (t, noise, present, known), other))
    assert len(noise.unique(dim=0)) == 1000
    assert abs(noise.std() - 1) < 0.03
    assert abs(present.float().mean() - 0.5) < 0.05
    assert (known.sum(1).bincount() / 1000 - torch.tensor([0.1] * 5 + [0.5])).abs().max() < 0.04
    torch.testing.assert_close(draws.times(0, 1, range(1000), 1000, shift=4), (t.logit() + math.log(4)).sigmoid())
    assert (t.sort().values.diff() - 1e-3).abs().max() < 1e-6


@given(SEEDS, st.integers(20, 100))
def test_each_pass_reads_every_item_once_in_an_order_of_its_own(seed, length):
    first, second = ([draws.sample_index(seed, epoch * length + i, length) for i in range(length)] for epoch in (0, 1))
    assert sorted(first) == sorted(second) == list(range(length))
    assert first != second
