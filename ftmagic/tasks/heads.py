"""Fitting a linear head on fixed features, and predicting rows with heads that did not see them."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from scipy import linalg, sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge, SGDClassifier
from sklearn.model_selection import GroupKFold

from ftmagic.serving.classifier import Head
from ftmagic.serving.features import Matrix
from ftmagic.serving.predictor import Example, Prediction
from ftmagic.serving.task import Task, number_in, tags_in

USUAL_STRENGTH = 20
"""scikit-learn's `C`. It is given as the rows' weight, since version 1.10 deprecates the name."""

FOLDS = 5
_STRENGTHS = (USUAL_STRENGTH, 4, 100)
# L-BFGS keeps some 30 copies of the weights of all labels, in 64 bits.
_MOST_JOINT_WEIGHTS = 2_500_000
_MOST_ROWS_IN_THE_DUAL, _ENOUGH_ROWS, _NEVER = 1500, 3000, -20.0

Indices = Any
Merit = Callable[[list[Prediction], list[Example]], float]


def targets_of(task: Task, examples: Sequence[Example]) -> Any:
    """Each row's number, its label's place among the task's, or a truth for each tag."""
    answers = [each.reference or "" for each in examples]
    places = {label: place for place, label in enumerate(task.label_counts)}
    if task.kind == "number":
        return np.array([number_in(each) or 0 for each in answers])
    if task.kind == "label":
        return np.array([places.get(each, -1) for each in answers])
    truths = np.zeros((len(answers), len(places)), np.bool_)
    for row, answer in zip(truths, answers, strict=True):
        tags = tags_in(answer, task.tag_style.separator)
        row[[places[tag] for tag in tags if tag in places]] = True
    return truths


class HeadFitter:
    """Fits heads on any of the rows whose `features` it has."""

    def __init__(self, task: Task, features: Matrix, examples: Sequence[Example]) -> None:
        self._task, self._examples, self._targets = task, examples, targets_of(task, examples)
        self._weights = np.array([task.label_weights.get(it.reference or "", 1) for it in examples])
        self._features, self._own = features, features
        self._to_original: Callable[[Any, Any], tuple[Any, Any]] = lambda *head: head
        if not sparse.issparse(features):
            self._standardize()
        elif features.shape[0] <= min(_MOST_ROWS_IN_THE_DUAL, features.shape[1]):
            self._reduce()

    def fit(self, strength: float = USUAL_STRENGTH, rows: Indices = slice(None)) -> Head:
        features, targets = self._own[rows], self._targets[rows]
        weights, bounds = strength * self._weights[rows], (0.0, 0.0)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            if self._task.kind == "number":
                ridge = Ridge(USUAL_STRENGTH / strength).fit(features, targets)
                slopes, bias = ridge.coef_[:, None], np.array([ridge.intercept_])
                bounds = float(targets.min()), float(targets.max())
            elif self._task.kind == "tags":
                slopes, bias = _one_by_one(features, iter(targets.T), weights)
            else:
                slopes, bias = _jointly(features, targets, len(self._task.label_counts), weights)
        slopes, bias = self._to_original(slopes, bias)
        return Head(np.asarray(slopes, np.float32), np.asarray(bias, np.float64), bounds)

    def cross_validate(self, merit: Merit) -> tuple[float, list[Prediction], list[Example]]:
        """The best strength, and under it predictions for rows that their heads did not see."""
        folds, heads = self._folds(), dict[tuple[float, int], list[Prediction]]()

        def tried(strength: float, count: int) -> tuple[list[Prediction], list[Example]]:
            for number, (seen, unseen) in enumerate(folds[:count]):
                if (strength, number) not in heads:
                    logits = (head := self.fit(strength, seen)).logits(self._features[unseen])
                    heads[strength, number] = head.predictions(self._task, logits)
            rows = [self._examples[row] for _, unseen in folds[:count] for row in unseen]
            return [it for n in range(len(folds[:count])) for it in heads[strength, n]], rows

        if not folds:
            return USUAL_STRENGTH, [], []
        enough = -(-_ENOUGH_ROWS // len(folds[0][1]))
        # Sparse features are slow to fit, and their score hardly moves with the strength.
        strengths = _STRENGTHS[:1] if sparse.issparse(self._features) else _STRENGTHS
        best = max(strengths, key=lambda it: merit(*tried(it, max(enough // 2, 1))))
        return best, *tried(best, enough)

    def _folds(self) -> list[tuple[Indices, Indices]]:
        """Rows of one group, or with one prompt, share a fold."""
        groups = np.unique([it.group or it.key[:200] for it in self._examples], return_inverse=True)
        if (count := len(groups[0])) < 2:
            return []
        shuffled = np.random.RandomState(0).permutation(count)[groups[1]]
        return list(GroupKFold(min(FOLDS, count)).split(shuffled, groups=shuffled))

    def _standardize(self) -> None:
        """The states of a model that was not made to embed lie close together."""
        mean = self._features.mean(0)
        spread = min(float(np.sqrt(np.square(self._features - mean).sum(1).mean())), 1) or 1
        self._own = (self._features - mean) / spread
        self._to_original = lambda slopes, bias: (slopes / spread, bias - mean @ slopes / spread)

    def _reduce(self) -> None:
        """A few rows span as few dimensions, and a fit within those is the same and far faster."""
        products = (self._features @ self._features.T).toarray().astype(np.float64)
        root = linalg.cholesky(products + 1e-4 * np.eye(len(products)), lower=True)
        self._own = root.astype(np.float32)
        self._to_original = lambda slopes, bias: (
            self._features.T @ np.float32(linalg.solve_triangular(root.T, slopes)),
            bias,
        )


def _jointly(features: Matrix, targets: Any, labels: int, weights: Any) -> tuple[Any, Any]:
    present = np.unique(targets[targets >= 0])
    if not 1 < len(present) <= _MOST_JOINT_WEIGHTS / features.shape[1]:
        return _one_by_one(features, (targets == each for each in range(labels)), weights)
    known = targets >= 0
    model = LogisticRegression(max_iter=300).fit(features[known], targets[known], weights[known])
    slopes, bias = np.zeros((features.shape[1], labels)), np.full(labels, _NEVER)
    halves = np.array([-0.5, 0.5]) if len(present) == 2 else 1  # two labels share one column
    slopes[:, present], bias[present] = model.coef_.T * halves, model.intercept_ * halves
    return slopes, bias


def _one_by_one(features: Matrix, targets: Iterator[Any], weights: Any) -> tuple[Any, Any]:
    """A logistic regression for each label against the rest, of which only the weights stay."""
    slopes, offsets = [], []
    for target in targets:
        slope, offset = np.zeros(features.shape[1], np.float32), -_NEVER if target.all() else _NEVER
        if target.any() and not target.all():
            if sparse.issparse(features):
                model = SGDClassifier(loss="log_loss", alpha=1 / weights.sum(), random_state=0)
                model.set_params(max_iter=10, tol=None, average=True)
                model.fit(features, target, sample_weight=weights / weights.mean())
            else:
                model = LogisticRegression(max_iter=300).fit(features, target, weights)
            slope[:], offset = model.coef_[0], model.intercept_[0]
        slopes.append(slope)
        offsets.append(offset)
    return np.stack(slopes, axis=1), np.array(offsets)
