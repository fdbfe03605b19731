"""End-to-end forecasting, from a table to a CSV."""

import dataclasses
import io
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from PIL import Image

import seq2seq_jax
from seq2seq_jax import UserError
from seq2seq_jax.experiment import find_experiment
from seq2seq_jax.main import run_command
from seq2seq_jax.models.factory import BUILTIN_FACTORIES
from seq2seq_jax.runs.metadata import find_split_file
from tests.support import assert_close, assert_contains_items
from tests.tasks.series.support import WINDOW_SETTINGS, make_panel

pytestmark = pytest.mark.slow

SETTINGS = WINDOW_SETTINGS | {
    "model.hidden": 16,
    "train.steps": 300,
    "train.horizon": 300,
    "train.learning_rate": 0.02,
    "decode.paths": 60,
}
TINY_RNN_SETTINGS = SETTINGS | {"model.cell": "rnn", "train.steps": 8, "train.horizon": 8}
COLUMNS = {"target": ["sales", "heat"], "input": "rain"}
ROW_COUNT = 1_500
NOISE_STDS = np.array([20, 0.001])


def compute_signal(days):
    """Returns two series of very different scales, with a weekly season."""
    return np.stack([5_000 + 100 * (days % 7), np.where(days % 7 == 0, 0.01, 0)], axis=-1)


def make_frame():
    rng = np.random.RandomState(0)
    targets = compute_signal(np.arange(ROW_COUNT)) + NOISE_STDS * rng.randn(ROW_COUNT, 2)
    return pd.DataFrame(
        np.column_stack([targets, rng.rand(ROW_COUNT)]),
        index=pd.date_range("2020-01-01", periods=ROW_COUNT, name="day"),
        columns=["sales", "heat", "rain"],
    )


FRAME = make_frame()


def train_forecaster(frame, workdir, settings=SETTINGS, **kwargs):
    return seq2seq_jax.train(
        "forecast", train=frame, workdir=workdir, columns=COLUMNS, settings=settings, **kwargs
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_forecaster(FRAME, tmp_path_factory.mktemp("forecast"))


@pytest.fixture
def run_subcommand(run, capsys):
    """A function that runs a subcommand on `run`, and returns stdout or, on error, stderr."""

    def run_and_capture(subcommand, *flags, expected_status=0):
        capsys.readouterr()
        assert run_command([subcommand, f"--workdir={run.directory}", *flags]) == expected_status
        captured = capsys.readouterr()
        return captured.err if expected_status else captured.out

    return run_and_capture


def test_predict_writes_and_plots_the_next_times_in_the_original_units(run_subcommand):
    FRAME.to_csv("clean.csv")
    output = run_subcommand("predict", "--input=clean.csv", "--plot=a.png")
    assert output.startswith("day,sales,heat,sales_low,sales_high,heat_low,heat_high\n")
    forecast = pd.read_csv(io.StringIO(output), index_col=0)
    assert list(forecast.index) == ["2024-02-09", "2024-02-10", "2024-02-11"]

    expected_values = compute_signal(ROW_COUNT + np.arange(3))
    assert (np.abs(forecast[["sales", "heat"]] - expected_values) < 3 * NOISE_STDS).all(axis=None)
    highs = forecast[["sales_high", "heat_high"]].values
    lows = forecast[["sales_low", "heat_low"]].values
    expected_widths = 2 * 1.645 * NOISE_STDS  # The central 90% of a normal distribution.
    assert (np.abs(np.log((highs - lows) / expected_widths)) < np.log(2)).all()
    assert len(Image.open("a.png").getcolors(10**6)) > 50


def test_predict_is_independent_of_file_format_and_row_order(run_subcommand):
    FRAME.to_csv("clean.csv")
    reordered = FRAME[:-15:-1][["rain", "heat", "sales"]].rename(columns=str.upper)
    reordered.to_csv("german.csv", sep=";", decimal=",", date_format="%d.%m.%Y")
    expected_output = run_subcommand("predict", "--input=clean.csv")
    assert run_subcommand("predict", "--input=german.csv").lower() == expected_output


def test_evaluate_matches_individual_forecasts(run):
    rows = FRAME[-30:]
    origins = range(14, 28)
    train_stds = FRAME[:1_200].std(ddof=0).values[:2]
    forecasts = [run.predict(rows[:origin]) for origin in origins]
    actual = np.stack([rows.values[origin : origin + 3, :2] for origin in origins])
    errors = np.stack([forecast.values for forecast in forecasts]) - actual
    lows = np.stack([forecast.low for forecast in forecasts])
    highs = np.stack([forecast.high for forecast in forecasts])

    results = run.evaluate(rows)
    assert results["count"] == 14
    assert_close(results["mse"], np.mean((errors / train_stds) ** 2), 1e-4)
    assert_close(results["mae"], np.mean(abs(errors) / train_stds), 1e-4)
    assert_close(results["coverage"], np.mean((lows <= actual) & (actual <= highs)), 1e-4)
    expected_rmse = np.sqrt((errors**2).mean(axis=(0, 1)))
    assert_close(list(results["rmse"].values()), list(expected_rmse), 1e-4)
    last_values = rows.values[13:27, None, :2]
    expected_naive_mae = np.mean(abs(last_values - actual) / train_stds)
    assert_close(results["baselines"]["repeat_last"]["mae"], expected_naive_mae)


def test_model_beats_the_seasonal_naive_baseline(run):
    baselines = run.results["baselines"]
    assert list(baselines) == ["repeat_last", "seasonal_naive", "linear"]
    assert run.results["mse"] < baselines["seasonal_naive"]["mse"]


def test_evaluate_reproduces_the_test_results(run, run_subcommand):
    results = json.loads(run_subcommand("evaluate"))
    assert_contains_items(results, run.results)
    assert run.evaluate(FRAME) == results  # The rows of train and dev are excluded.


def test_interval_has_its_nominal_coverage(run, run_subcommand):
    assert 0.84 < run.results["coverage"] < 0.97
    assert 0.4 < json.loads(run_subcommand("evaluate", "--interval=0.5"))["coverage"] < 0.65


def test_score_is_the_density_of_the_samples(run, run_subcommand):
    FRAME[:14].to_csv("past.csv")
    paths = pd.read_csv(io.StringIO(run_subcommand("sample", "--input=past.csv", "--n=4000")))
    first_step = paths[paths.day == "2020-01-15"][["sales", "heat"]]
    assert list(paths.path[:4]) == [1, 1, 1, 2]
    assert len(first_step) == 4_000

    # One target is missing after the first step, so only that step is scored.
    FRAME[:17].assign(heat=FRAME.heat[:15]).to_csv("observed.csv")
    distribution = scipy.stats.norm(first_step.mean(), first_step.std() / run.widening)
    expected_log_density = distribution.logpdf(FRAME.values[14, :2]).sum()
    log_density = float(run_subcommand("score", "--input=observed.csv"))
    assert log_density == pytest.approx(expected_log_density, abs=0.15)


def test_samples_depend_on_the_seed(run_subcommand):
    FRAME[:14].to_csv("past.csv")
    default_output = run_subcommand("sample", "--input=past.csv")
    assert run_subcommand("sample", "--input=past.csv", "--seed=1") != default_output


@pytest.mark.parametrize(
    ("frame", "flags", "message"),
    [
        (FRAME[:13], [], "has 13 rows, but 14 are required"),
        (FRAME[::7], [], "the step between rows is 1 week, but this run's is 1 day"),
        (FRAME.drop(columns="rain"), [], "unknown column 'rain'"),
        (FRAME.assign(rain=FRAME.rain[:-14]), [], "'rain' has no value in the last 14 rows"),
        (FRAME, ["--columns=target:sales"], "reads 2 targets and 1 other input"),
        (FRAME, ["--beam=2"], "--beam does not apply to a run that forecasts"),
        (FRAME, ["--interval=90"], "decode.interval"),
        (FRAME, ["--plot=history.csv"], "must end in .png"),
    ],
)
def test_predict_rejects_invalid_input(run_subcommand, frame, flags, message):
    frame.to_csv("history.csv")
    assert message in run_subcommand("predict", "--input=history.csv", *flags, expected_status=2)
    assert Path("history.csv").read_text() == frame.to_csv()


def test_test_values_do_not_affect_the_weights(run):
    changed_frame = FRAME.copy()
    changed_frame[1_350:] *= -3
    changed_run = train_forecaster(changed_frame, "changed")
    jax.tree.map(np.testing.assert_array_equal, changed_run.weights, run.weights)
    assert changed_run.window_config == run.window_config
    assert changed_run.metadata.baselines.train_weights == run.metadata.baselines.train_weights
    assert changed_run.results["mse"] > 2 * run.results["mse"]


def test_resume_requires_the_same_values_and_roles(run):
    shutil.copytree(str(run.directory), "copy")
    assert train_forecaster(FRAME.rename(columns=str.upper), "copy").results == run.results
    with pytest.raises(UserError, match="other train data"):
        train_forecaster(FRAME * 2, "copy")
    with pytest.raises(UserError, match="other train data"):
        seq2seq_jax.train("forecast", train=FRAME, workdir="copy", settings=SETTINGS)


def test_interval_is_widened_to_its_nominal_coverage_on_dev():
    noisy_frame = FRAME.copy()
    noisy_frame.iloc[1_200:, :2] += 4 * NOISE_STDS * np.random.RandomState(1).randn(300, 2)
    results = train_forecaster(noisy_frame, "noisy").results
    assert results["widening"] > 2
    assert 0.85 < results["coverage"] < 0.95
    dev_results = seq2seq_jax.load("noisy").evaluate(noisy_frame[1_186:1_350])
    assert dev_results["coverage"] == pytest.approx(0.9, abs=0.003)


def test_correction_is_dropped_for_a_network_that_fits_noise():
    noise = pd.Series(np.random.RandomState(0).randn(600))
    settings = SETTINGS | {"train.eval_every": 300, "model.dropout": 0, "model.hidden": 64}
    results = seq2seq_jax.train("forecast", train=noise, workdir="run", settings=settings).results
    assert results["correction"] == 0
    assert results["mse"] == results["baselines"]["linear"]["mse"]


def test_point_forecast_has_no_interval():
    settings = SETTINGS | {"model.output": "point", "train.steps": 2}
    del settings["decode.paths"]
    run = train_forecaster(FRAME[:100], "point", settings)
    assert run.predict(FRAME).csv().startswith("day,sales,heat\n")
    assert "coverage" not in run.results
    with pytest.raises(UserError, match=r"model\.output=gaussian"):
        run.sample(FRAME)


class TestSparseCounts:
    """Counts that are mostly 0, with closed Sundays and two sentinel values."""

    DAYS = pd.date_range("2023-01-02", periods=300, freq=pd.offsets.CDay(weekmask="1111110"))
    COUNTS = np.random.RandomState(0).poisson(0.3, 300).astype(float)

    @pytest.fixture(scope="class")
    @classmethod
    def rows(cls):
        rows = [
            {"day": day, "sold": count} for day, count in zip(cls.DAYS, cls.COUNTS, strict=True)
        ]
        rows[7]["sold"] = -9999
        rows[50]["sold"] = -9999
        return rows

    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, rows, tmp_path_factory):
        workdir = tmp_path_factory.mktemp("counts")
        settings = SETTINGS | {"model.cell": "rnn", "train.steps": 2, "data.missing": -9999}
        seq2seq_jax.train("forecast", train=rows, workdir=workdir, settings=settings)
        return seq2seq_jax.load(workdir)

    def test_declared_sentinel_is_missing_in_train_and_later_files(self, run, rows):
        assert run.window_config.ranges == ((0, self.COUNTS[:240].max()),)
        (series,) = run.read(rows[:14])
        assert np.isnan(series.values[7, 0])

    def test_predict_rejects_an_undeclared_sentinel(self, run, rows):
        with pytest.raises(UserError, match=r"line 16: '9999.0' .* extreme outlier"):
            run.predict([*rows[:14], {"day": self.DAYS[14], "sold": 9999}])

    def test_forecasts_and_metrics_use_open_days_and_the_lower_bound(self, run, rows):
        origins = range(284, 298)
        forecasts = [run.predict(rows[origin - 14 : origin]) for origin in origins]
        for origin, forecast in zip(origins, forecasts, strict=True):
            assert forecast.times.tolist() == list(self.DAYS[origin : origin + 3])
        values = np.stack([forecast.values[:, 0] for forecast in forecasts])
        lows = np.stack([forecast.low[:, 0] for forecast in forecasts])
        highs = np.stack([forecast.high[:, 0] for forecast in forecasts])
        assert values.min() >= 0
        assert lows.min() == 0
        assert min(forecast.paths.min() for forecast in forecasts) == 0

        actual = np.stack([self.COUNTS[origin : origin + 3] for origin in origins])
        results = run.evaluate(rows[270:])
        assert_close(results["coverage"], np.mean((lows <= actual) & (actual <= highs)), 1e-4)
        assert_close(results["rmse"]["sold"], np.sqrt(np.mean((values - actual) ** 2)), 1e-4)


@pytest.fixture(scope="module")
def two_seed_run(tmp_path_factory):
    return train_forecaster(FRAME, tmp_path_factory.mktemp("seeds"), TINY_RNN_SETTINGS, seeds=2)


def test_multi_seed_forecast_is_the_mean_of_its_members(two_seed_run):
    member_values = [member.predict(FRAME).values[0] for member in two_seed_run.members]
    assert_close(two_seed_run.predict(FRAME).values[0], np.mean(member_values, axis=0))


def test_compare_reports_the_difference_in_mse(two_seed_run):
    workdirs = [str(member.directory) for member in two_seed_run.members]
    first_row, second_row = seq2seq_jax.compare(workdirs).rows
    expected_difference = two_seed_run.members[1].results["mse"] - first_row.values["mse"]
    assert_close(second_row.difference.value, expected_difference)


def test_compare_rejects_a_text_decoding_flag(two_seed_run):
    assert run_command(["compare", str(two_seed_run.directory), "--beam=2"]) == 2


def test_report_charts_the_actual_values(two_seed_run):
    report = seq2seq_jax.write_report(str(two_seed_run.directory)).read_text("utf-8")
    assert "actual<" in report


def test_fine_tuning_on_earlier_rows_warns_of_overlap(two_seed_run, capsys):
    tuned_run = seq2seq_jax.train(
        train=FRAME[:500],
        workdir="tuned",
        init_from=str(two_seed_run.members[0].directory),
        columns=COLUMNS,
        settings=TINY_RNN_SETTINGS,
    )
    assert tuned_run.metadata.seen_until == two_seed_run.metadata.seen_until
    assert "later times" in capsys.readouterr().err


def test_fine_tuning_rejects_another_number_of_columns(two_seed_run):
    init_from = str(two_seed_run.members[0].directory)
    with pytest.raises(UserError, match="this data has 1 target"):
        seq2seq_jax.train(train=FRAME[["sales"]], workdir="other", init_from=init_from)


def make_shop(series_id, scale, row_count, seed):
    """Returns a weekly pattern that a sale, which is known in advance, raises by half."""
    rng = np.random.RandomState(seed)
    is_sale = rng.rand(row_count) < 0.2
    weekdays = np.arange(row_count) % 7
    level = 1 + 0.1 * weekdays + np.where(is_sale, 0.5, 0) + 0.02 * rng.randn(row_count)
    days = pd.date_range("2024-01-01", periods=row_count)
    return pd.DataFrame({"unique_id": series_id, "ds": days, "y": scale * level, "sale": is_sale})


@pytest.fixture(scope="module")
def panel_run(tmp_path_factory):
    shops = [make_shop(f"s{index}", 3**index, 100 + 10 * index, index) for index in range(12)]
    return seq2seq_jax.train(
        "forecast",
        train=pd.concat(shops),
        workdir=tmp_path_factory.mktemp("panel"),
        columns="known:sale",
        settings=SETTINGS | {"train.learning_rate": 0.01},
    )


@pytest.fixture
def new_shops():
    return pd.concat(
        [
            make_shop("huge", scale=1e9, row_count=53, seed=0),
            make_shop("young", scale=1e-3, row_count=13, seed=1),
            make_shop("few", scale=1, row_count=6, seed=2),
        ]
    )


def test_future_covariate_halves_the_error_of_the_linear_baseline(panel_run):
    assert panel_run.results["mase"] < 0.5 * panel_run.results["baselines"]["linear"]["mase"]


def test_saved_panel_split_reproduces_the_test_results(panel_run):
    results = panel_run.evaluate(find_split_file(panel_run.directory, "test"))
    assert_contains_items(results, panel_run.results)


def test_panel_model_forecasts_unseen_series_of_any_scale(panel_run, new_shops, capsys):
    is_future = new_shops.groupby("unique_id").cumcount(ascending=False).to_numpy() < 3
    new_shops.assign(y=new_shops.y.mask(is_future)).to_csv("new.csv", index=False)
    capsys.readouterr()
    flags = [f"--workdir={panel_run.directory}", "--input=new.csv", "--plot=a.png", "--show=young"]
    assert run_command(["predict", *flags]) == 0
    captured = capsys.readouterr()

    forecast = pd.read_csv(io.StringIO(captured.out), parse_dates=["ds"])
    expected = new_shops[is_future][:6]
    assert list(forecast) == ["unique_id", "ds", "y", "y_low", "y_high"]
    assert "rows: 'few'" in captured.err
    assert forecast.values[:, :2].tolist() == expected.values[:, :2].tolist()
    assert np.abs(forecast.y / expected.y.values - 1).max() < 0.2
    single_forecast = panel_run.predict(pd.read_csv("new.csv")[:53])["huge"]
    assert_close(single_forecast.values[:, 0], forecast.y[:3].values)


def test_predict_requires_the_future_covariates(panel_run, new_shops):
    with pytest.raises(UserError, match="no 'sale' for some of the next 3 times"):
        panel_run.predict(new_shops)


@pytest.fixture(scope="module")
def short_series():
    return make_panel({"a": (0, 80)}).drop(columns="unique_id")


@pytest.fixture(scope="module")
def point_runs(short_series, tmp_path_factory):
    """Two point forecasters: the built-in dense model, and the same under custom names."""
    parts = {
        "encoder": {"custom": BUILTIN_FACTORIES["encoder"]["dense"]},
        "decoder": {"custom": BUILTIN_FACTORIES["decoder"]["direct"]},
    }
    _, experiment = find_experiment("forecast")
    experiment = dataclasses.replace(experiment, parts=parts)
    runs = []
    for encoder, decoder in (("dense", "direct"), ("custom", "custom")):
        settings = WINDOW_SETTINGS | {
            "model.hidden": 4,
            "model.encoder": encoder,
            "model.decoder": decoder,
            "model.output": "point",
            "train.steps": 8,
            "train.horizon": 16,
        }
        workdir = tmp_path_factory.mktemp(encoder)
        runs.append(
            seq2seq_jax.train(experiment, train=short_series, workdir=workdir, settings=settings)
        )
    return runs


def test_training_is_independent_of_component_names(point_runs):
    builtin_run, custom_run = point_runs
    assert custom_run.window_config == builtin_run.window_config
    assert custom_run.results["loss"] == builtin_run.results["loss"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"paths": 5}, "paths=5 requires a run trained with model.output=gaussian"),
        ({"seed": 1}, "seed=1 requires a run trained with model.output=gaussian"),
        ({"beam": 2}, "unknown option for a forecast 'beam'"),
    ],
)
def test_predict_rejects_an_option_that_would_be_ignored(
    point_runs, short_series, options, message
):
    builtin_run, _ = point_runs
    with pytest.raises(UserError, match=message):
        builtin_run.predict(short_series, **options)


def test_evaluate_accepts_only_forecast_metrics(run, run_subcommand):
    assert_contains_items(json.loads(run_subcommand("evaluate", "--metrics=mase")), run.results)
    assert "unknown metric 'ter'" in run_subcommand("evaluate", "--metrics=ter", expected_status=2)
