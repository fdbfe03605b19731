"""The naive, seasonal naive and linear baselines that a forecasting model is compared with."""

from typing import NamedTuple, Self

import msgspec
import numpy as np
from jaxtyping import Bool, Float

from seq2seq_jax.tasks.series.windows import HorizonValues, TargetScales, WindowBatch, Windows

RidgeWeights = Float[np.ndarray, "features horizon"]

_RIDGE_PENALTIES = 10.0 ** np.arange(-2, 6)
_WEIGHTS_DTYPE = "<f4"
# Each target of each window is one regression sample. More samples barely change the fit.
_MAX_SAMPLES_PER_SPLIT = 40_000
_MIN_WINDOWS_PER_SPLIT = 256
_SAMPLES_PER_BATCH = 1_024
# In a panel, a nearly constant history that is followed by a jump gives a huge scaled change.
_MAX_PANEL_CHANGE = 10


class Baselines(msgspec.Struct, frozen=True):
    """The fitted baselines.

    The linear baseline is ridge regression from a target's history to its horizon, both relative
    to the last observed value. All targets and series share its weights.

    Attributes:
        season: The period of the seasonal naive forecast, in rows.
        train_weights: The regression weights fitted on train, as little-endian float32: a row for
            each step of the history, and one for the intercept.
        refit_weights: The weights fitted on all splits, for forecasts that follow all of them.
    """

    season: int
    train_weights: bytes = msgspec.field(name="linear")
    refit_weights: bytes = msgspec.field(default=b"", name="refitted")

    @classmethod
    def fit(cls, train: Windows, dev: Windows, test: Windows | None = None) -> Self:
        """Fits the regression. Dev selects the penalty, and the last split that of the refit."""
        train_moments = _compute_moments(train)
        dev_moments = _compute_moments(dev)
        train_weights = train_moments.solve(_select_penalty(train_moments, dev_moments))

        earlier_moments = train_moments
        last_moments = dev_moments
        if test is not None:
            earlier_moments = train_moments.merge(dev_moments)
            last_moments = _compute_moments(test)
        refit_penalty = _select_penalty(earlier_moments, last_moments)
        refit_weights = earlier_moments.merge(last_moments).solve(refit_penalty)
        return cls(
            season=train.config.season,
            train_weights=train_weights.astype(_WEIGHTS_DTYPE).tobytes(),
            refit_weights=refit_weights.astype(_WEIGHTS_DTYPE).tobytes(),
        )

    def predict_naive(self, batch: WindowBatch) -> dict[str, HorizonValues]:
        """Returns the forecasts of the two naive baselines, by name."""
        steps = np.arange(batch.config.horizon)
        return {
            "repeat_last": batch.past_targets[..., np.full_like(steps, -1), :],
            "seasonal_naive": batch.past_targets[..., steps % self.season - self.season, :],
        }

    def predict_linear(
        self, batch: WindowBatch, use_refit: Bool[np.ndarray, "*batch"]
    ) -> HorizonValues:
        """Returns the linear forecast, by `refit_weights` for the windows marked in `use_refit`."""
        features = _make_features(batch)
        horizon = batch.config.horizon

        def predict_changes(weight_bytes: bytes) -> HorizonValues:
            weights = np.frombuffer(weight_bytes, _WEIGHTS_DTYPE).reshape(-1, horizon)
            changes = features.reshape(-1, features.shape[-1]) @ weights
            return changes.reshape(*features.shape[:-1], horizon).swapaxes(-1, -2)

        changes = predict_changes(self.train_weights)
        if self.refit_weights and use_refit.any():
            changes[use_refit] = predict_changes(self.refit_weights)[use_refit]
        return np.asarray(batch.last_targets + _get_change_scale(batch) * changes)


class _Moments(NamedTuple):
    """The sufficient statistics of a least-squares problem: XᵀX and XᵀY."""

    gram: Float[np.ndarray, "features features"]
    cross: Float[np.ndarray, "features horizon"]

    def merge(self, other: _Moments) -> _Moments:
        return _Moments(self.gram + other.gram, self.cross + other.cross)

    def solve(self, penalty: float) -> RidgeWeights:
        return np.linalg.solve(self.gram + penalty * np.eye(len(self.gram)), self.cross)

    def compute_loss(self, weights: RidgeWeights) -> float:
        """Returns the sum of squared errors, less the constant YᵀY."""
        return float((weights * (self.gram @ weights - 2 * self.cross)).sum())


def _select_penalty(fit_moments: _Moments, validation_moments: _Moments) -> float:
    losses = [
        validation_moments.compute_loss(fit_moments.solve(penalty)) for penalty in _RIDGE_PENALTIES
    ]
    return float(_RIDGE_PENALTIES[np.argmin(losses)])


def _get_change_scale(batch: WindowBatch) -> TargetScales:
    """Returns each window's own scale in a panel, so that large series do not dominate the fit."""
    return batch.history_std if batch.config.is_panel else np.array(batch.config.change_scale)


def _scale_changes(
    batch: WindowBatch, targets: Float[np.ndarray, "*batch time targets"]
) -> Float[np.ndarray, "*batch targets time"]:
    changes = (targets - batch.last_targets) / _get_change_scale(batch)
    return np.asarray(changes.swapaxes(-1, -2))


def _make_features(batch: WindowBatch) -> Float[np.ndarray, "*batch targets features"]:
    changes = _scale_changes(batch, batch.past_targets)
    return np.concatenate([changes, np.ones_like(changes[..., :1])], axis=-1)


def _compute_moments(windows: Windows) -> _Moments:
    """Estimates the moments of all `windows` from a subsample, one batch at a time."""
    config = windows.config
    feature_count = config.history + 1
    max_window_count = max(_MAX_SAMPLES_PER_SPLIT // config.target_count, _MIN_WINDOWS_PER_SPLIT)
    subsample = windows.subsample(max_window_count)

    products = np.zeros((feature_count, feature_count + config.horizon))
    for batch in subsample.iterate_batches(max(_SAMPLES_PER_BATCH // config.target_count, 1)):
        features = _make_features(batch)[batch.is_real].reshape(-1, feature_count)
        changes = _scale_changes(batch, batch.filled_targets)[batch.is_real]
        if config.is_panel:
            changes = changes.clip(-_MAX_PANEL_CHANGE, _MAX_PANEL_CHANGE)
        products += features.T @ np.hstack([features, changes.reshape(-1, config.horizon)])

    products = products * len(windows) / len(subsample)
    return _Moments(gram=products[:, :feature_count], cross=products[:, feature_count:])
