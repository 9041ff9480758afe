"""The answers that a model may give, as a tree of their tokens."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

Answer = tuple[str, ...]
"""One label or number, or any number of tags."""
Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Growth:
    """How an answer goes on. Lists of tags are too many to write out beforehand."""

    longer: Callable[[Answer], Mapping[Answer, Tokens]]
    """The answers that have one more tag."""
    closing: Callable[[Answer], int]
    """How many of an answer's last tokens those do not share."""


@dataclass(frozen=True, eq=False)
class Choices:
    """A node of the tree: the answers whose tokens begin with `start`."""

    answers: Mapping[Answer, Tokens]
    growth: Growth | None = None
    start: Tokens = ()
    grown: frozenset[Answer] = frozenset()

    @cached_property
    def children(self) -> dict[int, "Choices"]:
        """The node after each token that may come next. A complete answer has none."""
        answers, grown, depth = dict(self.answers), set(self.grown), len(self.start)
        if growth := self.growth:
            for answer, tokens in self.answers.items():
                if answer and answer not in grown and len(tokens) - growth.closing(answer) <= depth:
                    answers |= growth.longer(answer)
                    grown.add(answer)
        by_token = defaultdict[int, dict[Answer, Tokens]](dict)
        for answer, tokens in answers.items():
            if len(tokens) > depth and tokens[:depth] == self.start:
                by_token[tokens[depth]][answer] = tokens
        return {
            token: Choices(own, growth, (*self.start, token), frozenset(grown & own.keys()))
            for token, own in by_token.items()
        }

    def after(self, tokens: Iterable[int]) -> "Choices":
        node = self
        for token in tokens:
            node = node.children[token]
        return node
