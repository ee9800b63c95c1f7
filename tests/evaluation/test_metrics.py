import numpy as np
import pytest
from pytest import approx
from scipy import special, stats
from sklearn import metrics
from sklearn.calibration import calibration_curve

from sslkd.data.tasks import MultiLabelTask, SingleLabelTask
from sslkd.evaluation.metrics import (
    calibration,
    compute_ensemble_metrics,
    disagreement,
    wilson_interval,
)


def score(labels, probabilities, classes):
    names, logits = np.array(classes, object)[labels], np.log(probabilities + 1e-9)[None]
    return compute_ensemble_metrics(names, logits, SingleLabelTask(tuple(classes)))["ensemble"]


@pytest.mark.parametrize("seed", range(12))
def test_scores_equal_scikit_learns(seed):
    rng, count = np.random.default_rng(seed), 2 + seed % 6
    labels = np.r_[np.arange(count), rng.integers(count, size=40)]
    p = rng.dirichlet(np.ones(count), 9)[rng.integers(9, size=len(labels))]  # With many ties.
    guesses, scores = p.argmax(1), score(labels, p, list("abcdefg"[:count]))
    assert scores["balanced_accuracy"] == approx(metrics.balanced_accuracy_score(labels, guesses))
    assert scores["accuracy"] == approx(metrics.accuracy_score(labels, guesses))
    assert scores["macro_f1"] == approx(metrics.f1_score(labels, guesses, average="macro"))
    assert scores["auc"] == approx(metrics.roc_auc_score(np.eye(count)[labels], p))
    binary = [metrics.accuracy_score(labels == c, guesses == c) for c in range(count)]
    assert scores["mean_binary_accuracy"] == approx(np.mean(binary))
    recall = metrics.recall_score(labels, guesses, average=None)
    assert list(scores["recall"].values()) == approx(recall)
    assert_by_class(scores, np.eye(count)[labels], np.eye(count)[guesses], p)


def assert_by_class(scores, truth, answers, p):
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        truth, answers, average=None, zero_division=0
    )
    specificity = metrics.recall_score(1 - truth, 1 - answers, average=None)
    for mean, by_class, expected in [
        ("sensitivity", "recall", recall),
        ("specificity", "class_specificity", specificity),
        ("precision", "class_precision", precision),
        ("macro_f1", "class_f1", f1),
        ("auc", "class_auc", metrics.roc_auc_score(truth, p, average=None)),
        (
            "mean_average_precision",
            "class_average_precision",
            metrics.average_precision_score(truth, p, average=None),
        ),
    ]:
        assert list(scores[by_class].values()) == approx(expected)
        assert scores[mean] == approx(expected.mean())


@pytest.mark.parametrize("seed", range(6))
def test_multi_label_scores_equal_scikit_learns(seed):
    rng, task = np.random.default_rng(seed), MultiLabelTask(tuple("abcd"))
    truth, logits = rng.random((60, 4)) < 0.3, rng.integers(-3, 3, (2, 60, 4)).astype(float)
    labels = np.array([task.label(np.array(task.classes)[row]) for row in truth], object)
    scores, p = (
        compute_ensemble_metrics(labels, logits, task)["ensemble"],
        special.expit(logits.mean(0)),
    )
    assert_by_class(scores, truth, p > 0.5, p)
    assert scores["accuracy"] == approx(metrics.accuracy_score(truth, p > 0.5))
    assert scores["mean_binary_accuracy"] == approx(1 - metrics.hamming_loss(truth, p > 0.5))
    balanced = map(metrics.balanced_accuracy_score, truth.T, p.T > 0.5, strict=True)
    assert scores["balanced_accuracy"] == approx(np.mean(list(balanced)))


def test_always_guessing_the_majority():
    scores = score(np.repeat([0, 1, 2], [80, 10, 10]), np.eye(3)[[0] * 100], list("abc"))
    assert scores["accuracy"] == approx(0.8)
    assert scores["balanced_accuracy"] == approx(1 / 3)
    assert scores["mean_binary_accuracy"] == approx(13 / 15)


def test_an_absent_class_has_no_recall_and_no_auc():
    scores = score(np.array([0, 1]), np.array([[0.8, 0.1, 0.1], [0.1, 0.8, 0.1]]), list("abc"))
    assert scores["recall"]["c"] is scores["class_auc"]["c"] is None
    assert scores["balanced_accuracy"] == scores["auc"] == scores["macro_f1"] == 1
    assert score(np.array([0]), np.array([[0.8, 0.2]]), list("ab"))["auc"] is None


def test_an_unknown_class_counts_as_an_error_and_no_label_not_at_all():
    names, logits = np.array(["a", "z", ""], object), np.array([[[2.0, 0]] * 3, [[0, 1.0]] * 3])
    scores = compute_ensemble_metrics(names, logits, SingleLabelTask(("a", "b")))
    assert scores["images"] == 2
    assert scores["ensemble"]["recall"] == {"a": 1, "b": None, "z": 0}
    assert scores["member_mean"]["accuracy"] == approx(0.25)


@pytest.mark.parametrize(("hits", "count"), [(0, 5), (3, 24), (200, 200)])
def test_the_interval_equals_scipys(hits, count):
    expected = stats.binomtest(hits, count).proportion_ci(method="wilson")
    assert wilson_interval(hits, count) == approx(tuple(expected), abs=1e-12)


def test_calibration_equals_scikit_learns():
    rng = np.random.default_rng(0)
    right, confidence = rng.random(200) < 0.7, np.r_[rng.uniform(0.3, 1, 199), 1]
    accuracy, mean = calibration_curve(right, confidence, n_bins=10, strategy="uniform")
    bins = calibration(right, confidence)
    assert [x["accuracy"] for x in bins] == approx(accuracy)
    assert [x["confidence"] for x in bins] == approx(mean)


def test_disagreement_is_the_mean_over_pairs():
    assert disagreement(np.array([[0, 0], [0, 1], [1, 2]])) == approx((0.5 + 1 + 1) / 3)
    assert disagreement(np.array([[0, 1]])) is None
