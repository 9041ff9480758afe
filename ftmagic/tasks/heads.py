"""Fitting a linear head on fixed features, and predicting rows with heads that did not see them."""

import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import linalg, optimize, sparse
from scipy.special import expit, logit
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge, SGDClassifier
from sklearn.model_selection import GroupKFold
from threadpoolctl import threadpool_limits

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
_A_NAME = "the name of a label"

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


def name_examples(task: Task) -> list[Example]:
    """A row for each label or tag whose name has a word, such as "card arrival". With ten rows
    to a label they are worth about a point."""
    if task.kind == "number" or len(task.joined_columns) > 1:
        return []
    named = {label: re.sub(r"[\W_]+", " ", label).casefold() for label in task.label_counts}
    return [
        Example(words, task.tag_style.write([label]) if task.kind == "tags" else label, id=_A_NAME)
        for label, words in named.items()
        if re.search(r"[^\W\d]{3}", words)
    ]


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
        # numpy's and SciPy's pools of threads get in each other's way, several times over.
        with (
            warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
            threadpool_limits(1),
        ):
            if self._task.kind == "number":
                ridge = Ridge(USUAL_STRENGTH / strength).fit(features, targets)
                slopes, bias = ridge.coef_[:, None], np.array([ridge.intercept_])
                bounds = float(targets.min()), float(targets.max())
            elif self._task.kind == "tags":
                slopes, bias = _each_against_the_rest(features, targets, weights)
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
        merits = {each: merit(*tried(each, max(enough // 2, 1))) for each in strengths}
        # Another strength must gain more than chance gives, since it also moves the confidences.
        merits[USUAL_STRENGTH] += abs(merits[USUAL_STRENGTH]) / 100
        best = max(merits, key=merits.__getitem__)
        return best, *tried(best, enough)

    def out_of_fold(self) -> list[Prediction]:
        """Every row's probabilities from a head that did not see it. Labels' names get none."""
        found: dict[int, Prediction] = {}
        for seen, unseen in self._folds():
            logits = (head := self.fit(USUAL_STRENGTH, seen)).logits(self._features[unseen])
            found |= zip(unseen.tolist(), head.predictions(self._task, logits, True), strict=True)
        return [found[row] for row in sorted(found)]

    def _folds(self) -> list[tuple[Indices, Indices]]:
        """Rows of one group, or with one prompt, share a fold. A label's name is always seen."""
        is_row = np.array([each.id != _A_NAME for each in self._examples])
        rows, names = np.flatnonzero(is_row), np.flatnonzero(~is_row)
        keys = [each.group or each.key[:200] for each in self._examples if each.id != _A_NAME]
        groups = np.unique(keys, return_inverse=True)
        if (count := len(groups[0])) < 2:
            return []
        shuffled = np.random.RandomState(0).permutation(count)[groups[1]]
        folds = GroupKFold(min(FOLDS, count)).split(shuffled, groups=shuffled)
        return [(np.concatenate([rows[seen], names]), rows[unseen]) for seen, unseen in folds]

    def _standardize(self) -> None:
        """The states of a model that was not made to embed lie close together."""
        mean = self._features.mean(0)
        spread = min(float(np.sqrt(np.square(self._features - mean).sum(1).mean())), 1) or 1
        self._own = (self._features - mean) / spread
        self._to_original = lambda slopes, bias: (slopes / spread, bias - mean @ slopes / spread)

    def _reduce(self) -> None:
        """A few rows span as few dimensions, and a fit within those is the same and far faster."""
        exact = self._features.astype(np.float64)
        products = (exact @ exact.T).toarray()
        root = linalg.cholesky(products + 1e-4 * np.eye(len(products)), lower=True)
        self._own = root.astype(np.float32)
        self._to_original = lambda slopes, bias: (
            self._features.T @ np.float32(linalg.solve_triangular(root.T, slopes)),
            bias,
        )


def _jointly(features: Matrix, targets: Any, labels: int, weights: Any) -> tuple[Any, Any]:
    present = np.unique(targets[targets >= 0])
    if not 1 < len(present) <= _MOST_JOINT_WEIGHTS / features.shape[1]:
        return _each_against_the_rest(features, targets[:, None] == np.arange(labels), weights)
    known = targets >= 0
    model = LogisticRegression(max_iter=300).fit(features[known], targets[known], weights[known])
    slopes, bias = np.zeros((features.shape[1], labels)), np.full(labels, _NEVER)
    halves = np.array([-0.5, 0.5]) if len(present) == 2 else 1  # two labels share one column
    slopes[:, present], bias[present] = model.coef_.T * halves, model.intercept_ * halves
    return slopes, bias


def _each_against_the_rest(features: Matrix, truths: Any, weights: Any) -> tuple[Any, Any]:
    """A logistic regression for each column of `truths`."""
    slopes = np.zeros((features.shape[1], truths.shape[1]), np.float32)
    bias = np.where(truths.all(0), -_NEVER, _NEVER)
    varying = np.flatnonzero(truths.any(0) & ~truths.all(0))
    if sparse.issparse(features):
        for column in varying:
            model = SGDClassifier(loss="log_loss", alpha=1 / weights.sum(), random_state=0)
            model.set_params(max_iter=10, tol=None, average=True)
            model.fit(features, truths[:, column], sample_weight=weights / weights.mean())
            slopes[:, column], bias[column] = model.coef_[0], model.intercept_[0]
    elif len(varying):
        slopes[:, varying], bias[varying] = _all_at_once(features, truths[:, varying], weights)
    return slopes, bias


def _all_at_once(features: Matrix, truths: Any, weights: Any) -> tuple[Any, Any]:
    """scikit-learn's objective for each column, summed. One product then serves them all."""
    width, total = truths.shape[1], weights.sum()
    shares, signs = (weights / total).astype(np.float32)[:, None], 2 * truths.astype(np.float32) - 1

    def objective(flat: Any) -> tuple[float, Any]:
        slopes, bias = np.float32(flat[:-width]).reshape(-1, width), np.float32(flat[-width:])
        margins = signs * (features @ slopes + bias)
        errors = -shares * signs * expit(-margins)
        loss = np.sum(shares * np.logaddexp(0, -margins), dtype=np.float64)
        gradient = features.T @ errors + slopes / total, errors.sum(0, keepdims=True)
        return loss + np.square(flat[:-width]).sum() / total / 2, np.vstack(gradient).ravel()

    start = np.concatenate([np.zeros(features.shape[1] * width), logit(truths.mean(0))])
    options = {"maxiter": 300, "gtol": 1e-4}
    found = optimize.minimize(objective, start, jac=True, method="L-BFGS-B", options=options).x
    return found[:-width].reshape(-1, width), found[-width:]
