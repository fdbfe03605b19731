"""Seasonal periods: the one detected in undated values, and the lag that scales MASE.

The MASE lag is fixed by the frequency, so that metrics are comparable between systems. It is not
the season of the model and of the seasonal naive baseline: daily data has a season of 7, and a
MASE lag of 1.
"""

import math
import re
from collections.abc import Sequence

import numpy as np

from seq2seq_jax.input_limits import MAX_WINDOW_ROWS
from seq2seq_jax.tasks.series.calendars import DAY, HOUR, MINUTE
from seq2seq_jax.tasks.series.frequency import Frequency
from seq2seq_jax.tasks.series.time_series import Series, get_longest_series

MAX_SEASON = 200

# M4's files have no times. The first letter of each id gives the frequency, from yearly to hourly.
_M4_SEASONS = {"Y": 1, "Q": 4, "M": 12, "W": 1, "D": 1, "H": 24}
# Bounds on the cost of the autocorrelation.
_MAX_SAMPLED_SERIES = 100
_MAX_SAMPLED_ROWS = 5_000
_MIN_DIFFERENCE_COUNT = 9


def detect_season(series_list: Sequence[Series]) -> int:
    """Returns the lag at which the first target's differences are autocorrelated, or else 1."""
    lagged_products = np.zeros(MAX_SEASON + 2)
    difference_count = 0
    stride = math.ceil(len(series_list) / _MAX_SAMPLED_SERIES)
    for series in series_list[::stride]:
        differences = np.diff(series.values[-_MAX_SAMPLED_ROWS:, 0])
        observed = differences[~np.isnan(differences)]
        if len(observed) < _MIN_DIFFERENCE_COUNT or observed.std() == 0:
            continue
        standardized = np.nan_to_num((differences - observed.mean()) / observed.std())
        length = len(standardized)
        for lag in range(min(length // 3, len(lagged_products))):
            lagged_products[lag] += standardized[lag:] @ standardized[: length - lag]
        difference_count += len(observed)
    if difference_count == 0:
        return 1

    autocorrelations = lagged_products / difference_count
    lags = np.arange(2, MAX_SEASON + 1)
    # A peak must exceed 0.1 by four standard errors of the autocorrelation of white noise.
    threshold = 0.1 + 4 / math.sqrt(difference_count)
    neighbors = np.maximum(autocorrelations[lags - 1], autocorrelations[lags + 1])
    peak_lags = lags[autocorrelations[lags] > np.maximum(neighbors, threshold)]
    if len(peak_lags) == 0:
        return 1
    # A multiple of the season correlates about as well as the season, so take the first high peak.
    peaks = autocorrelations[peak_lags]
    return int(peak_lags[peaks >= 0.8 * peaks.max()][0])


def get_mase_season(train: Sequence[Series], detected_season: int) -> int:
    """Returns the lag of the naive forecast that scales MASE.

    Args:
        train: The training series, which share a frequency.
        detected_season: The lag to use if the times are plain numbers.
    """
    frequency = get_longest_series(train).frequency
    if frequency.unit != "number":
        return _get_calendar_season(frequency)
    if all(series.is_undated for series in train):
        for letter, season in _M4_SEASONS.items():
            if all(re.fullmatch(rf"{letter}\d+", series.id) for series in train):
                return season
    return detected_season


def _get_calendar_season(frequency: Frequency) -> int:
    """Returns M4's lag (Makridakis et al. 2020) or, for a frequency that M4 lacks, GluonTS's."""
    if frequency.unit == "month":
        if 12 % frequency.size:
            return 1
        return frequency.get_season(MAX_WINDOW_ROWS)  # The rows in a year.
    if frequency.unit == "weekday" or frequency.size >= DAY:
        return 1
    if frequency.weekly_slots:  # Opening hours: the rows in a day or, if days differ, in a week.
        return frequency.get_season(len(frequency.weekly_slots))
    cycle_duration = DAY if frequency.size >= MINUTE else HOUR
    return 1 if cycle_duration % frequency.size else cycle_duration // frequency.size
