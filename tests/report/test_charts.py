"""The layout of line charts."""

import numpy as np
import pytest

from seq2seq_jax.report.charts import CHART_HEIGHT, CHART_WIDTH, Chart
from seq2seq_jax.tasks.base import ChartLine


@pytest.mark.parametrize("values", [[0, 0], [100, 100], [-3, -3], [0.013, 0.0171], [-2, 1e7], [5]])
def test_chart_points_are_in_bounds_and_consistent_with_ticks(values):
    chart = Chart.from_lines("title", [ChartLine("line", xs=range(len(values)), ys=values)])
    points = np.array(chart.polylines[0].points)
    assert (points >= 0).all()
    assert (points <= [CHART_WIDTH, CHART_HEIGHT]).all()

    tick_values = [float(tick.label.replace(",", "")) for tick in chart.y_ticks]
    tick_coordinates = [tick.coordinate for tick in chart.y_ticks]
    assert np.interp(values, tick_values, tick_coordinates) == pytest.approx(points[:, 1], abs=0.11)
