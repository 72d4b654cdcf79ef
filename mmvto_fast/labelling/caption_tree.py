"""The captions of all complete, consistent layouts, as a tree of tokens.

A model that only ever picks among a node's children cannot give an invalid or contradictory answer. Most nodes have one
child, since the questions are fixed text; the model has a say only at the forks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from random import Random
from typing import NamedTuple

from mmvto_fast.data.layout.captions import layout_caption
from mmvto_fast.data.layout.questions import COMPLETE_LAYOUTS, Layout, agrees


class Fork(NamedTuple):
    position: int  # how many of the caption's tokens come before it
    allowed: list[int]
    right: list[int]  # several, where a label leaves some answers open


class CaptionTree:
    """A caption ends at its last fork, where the rest of it is decided."""

    def __init__(self, tokenize: Callable[[str], Sequence[int]]) -> None:
        captions = {layout: tuple(tokenize(layout_caption(layout))) for layout in COMPLETE_LAYOUTS}
        if len(set(captions.values())) < len(captions):
            raise ValueError("the model's tokenizer cannot tell the answers apart")
        self._children: dict[tuple[int, ...], dict[int, list[Layout]]] = {}
        for layout, tokens in captions.items():
            for length, token in enumerate(tokens):
                self._children.setdefault(tokens[:length], {}).setdefault(token, []).append(layout)
        self._captions = {
            layout: tokens[: self._forks(tokens, layout)[-1].position + 1] for layout, tokens in captions.items()
        }

    def next_tokens(self, prefix: Sequence[int], known: Layout) -> list[int]:
        """The tokens after `prefix` that lead to a layout with the `known` answers. Empty after a whole caption."""
        children = self._children.get(tuple(prefix), {})
        return [token for token, layouts in children.items() if any(agrees(layout, known) for layout in layouts)]

    def longest(self, known: Layout) -> int:
        return max(len(tokens) for layout, tokens in self._captions.items() if agrees(layout, known))

    def layout_of(self, tokens: Sequence[int]) -> Layout:
        for layout, caption in self._captions.items():
            if tuple(tokens[: len(caption)]) == caption:
                return layout
        raise ValueError("the model gave no valid caption, which happens when its scores are not finite")

    def lesson(self, label: Layout, rng: Random) -> tuple[tuple[int, ...], list[Fork]]:
        """The tokens to feed a model, and the forks that `label` decides. Its unknown answers are drawn by lot."""
        tokens = self._captions[rng.choice([layout for layout in self._captions if agrees(layout, label)])]
        forks = self._forks(tokens, label)
        return tokens[: forks[-1].position], forks

    def _forks(self, tokens: tuple[int, ...], known: Layout) -> list[Fork]:
        forks = (
            Fork(length, list(self._children[tokens[:length]]), self.next_tokens(tokens[:length], known))
            for length in range(len(tokens))
            if len(self._children[tokens[:length]]) > 1
        )
        return [fork for fork in forks if len(fork.right) < len(fork.allowed)]
