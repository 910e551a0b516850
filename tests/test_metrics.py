import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sklearn

from treeattn.metrics import Metrics


def in_parts(predicted, target, weight, cut):
    first = Metrics().add(predicted[:cut], target[:cut], weight[:cut])
    return first + Metrics().add(predicted[cut:], target[cut:], weight[cut:])


@given(st.integers(0, 999), st.integers(0, 30), st.sampled_from([0, 1e9]))
def test_errors_in_any_batches_are_scikit_learns(seed, cut, centre):
    random = np.random.default_rng(seed)
    (predicted, target), weight = centre + random.normal(size=(2, 30, 3)), random.random(30)
    ours, given = in_parts(predicted, target, weight, cut), {"sample_weight": weight}
    assert ours.r2() == pytest.approx(sklearn.r2_score(target, predicted, **given), rel=1e-5)
    assert ours.mean_absolute_error == pytest.approx(
        sklearn.mean_absolute_error(target, predicted, **given)
    )
    assert ours.mean_squared_error == pytest.approx(
        sklearn.mean_squared_error(target, predicted, **given)
    )


@given(st.integers(0, 999), st.integers(0, 30))
def test_bits_have_two_accuracies(seed, cut):
    random = np.random.default_rng(seed)
    (predicted, target), weight = random.random((2, 30, 2)) < 0.5, random.random(30)
    ours, given = in_parts(predicted, target, weight, cut), {"sample_weight": weight}
    assert ours.accuracy == pytest.approx(1 - sklearn.hamming_loss(target, predicted, **given))
    assert ours.subset_accuracy == pytest.approx(sklearn.accuracy_score(target, predicted, **given))


def test_a_nan_target_does_not_count():
    ours = Metrics().add([[1, 0], [0, 0]], [[1, np.nan], [1, 0]])
    assert (ours.accuracy, ours.rows_wrong) == (pytest.approx(2 / 3), 1)
