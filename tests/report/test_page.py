"""The HTML report, rendered in a headless browser."""

import contextlib
import io
import shutil
from pathlib import Path

import numpy as np
import pytest

import seq2seq_jax
from seq2seq_jax import UserError
from seq2seq_jax.main import run_command
from seq2seq_jax.report.charts import CELL_SIZE
from tests.support import assert_close, read_logged_metrics, write_table

BROWSER_NAMES = ("chromium", "chromium-browser", "google-chrome")
OFFLINE_BROWSER_FLAGS = [
    "--disable-background-networking",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]

MARKUP = '</td><script>document.title="x"</script><img src=x>{{7*7}}&amp;'
NON_LATIN_PAIR = ("ab中文", "ʃɑ̃t͡ɕʰ 漢字")

READ_POLYLINE_YS = "polyline => [...polyline.points].map(point => point.y)"
READ_HEATMAP_CELLS = """cells => cells.map(
    cell => [cell.y.baseVal.value, cell.x.baseVal.value, cell.getAttribute('opacity')]
)"""
FIND_CLIPPED_LABELS = """labels => labels.filter(label => {
    const box = label.getBoundingClientRect();
    const svg = label.ownerSVGElement.getBoundingClientRect();
    return box.left < svg.left - 1 || box.right > svg.right + 1 || box.top < svg.top - 1;
}).map(label => label.textContent)"""


@pytest.fixture(scope="module")
def browser():
    executable = next(filter(None, map(shutil.which, BROWSER_NAMES)), None)
    if executable is None:
        pytest.skip("requires Chromium or Chrome on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=OFFLINE_BROWSER_FLAGS)


def open_report(browser, path, viewport_width):
    """Opens a report, and asserts that it loads nothing else, logs nothing and fits the width."""
    page = browser.new_page(viewport={"width": viewport_width, "height": 800})
    events = []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    url = Path(path).resolve().as_uri()
    page.goto(url)
    assert events == [url]
    assert page.evaluate("document.documentElement.scrollWidth") <= viewport_width
    return page


@pytest.fixture(scope="module")
def report_page(browser, trained_run, tmp_path_factory):
    """The report that the subcommand writes for `trained_run`."""
    workdir = shutil.copytree(trained_run.directory.path, tmp_path_factory.mktemp("report") / "run")
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        assert run_command(["report", f"--workdir={workdir}"]) == 0
    return open_report(browser, stdout.getvalue().strip(), viewport_width=1200)


@pytest.fixture(scope="module")
def markup_page(browser, multi_seed_run, tmp_path_factory):
    """A narrow report on `multi_seed_run`, for a test file with HTML and non-Latin text."""
    directory = tmp_path_factory.mktemp("markup")
    pairs = [(MARKUP, MARKUP), NON_LATIN_PAIR, ("abc", "cba")]
    path = seq2seq_jax.write_report(
        multi_seed_run.directory.path,
        directory / "report.html",
        test=write_table(directory / "<b>.tsv", pairs),
    )
    return open_report(browser, path, viewport_width=400)


def test_report_shows_test_results(report_page, trained_run):
    results = trained_run.results
    assert report_page.inner_text("#metrics b") == f"{results['exact_match']:.2f}"
    length_ranges = report_page.locator("#lengths td:first-child").all_inner_texts()
    assert length_ranges == list(results["by_length"])
    error_count = round(12 * (1 - results["exact_match"] / 100))
    assert report_page.locator("#worst td:first-child").count() == error_count


def test_report_plots_logged_losses(report_page, trained_run):
    rows = read_logged_metrics(trained_run.directory.path)
    losses = [row["loss"] for row in rows if row["split"] == "train"]
    ys = report_page.locator("#curves polyline").first.evaluate(READ_POLYLINE_YS)
    assert np.corrcoef(losses, ys)[0, 1] < -0.9999  # In SVG, y increases downward.
    assert "teacher forcing ratio" in report_page.inner_text("#curves")


def test_report_heatmap_matches_attention_weights(report_page, trained_run):
    cells = report_page.locator(".heatmap").first.locator("rect[opacity]")
    rendered_weights = np.zeros((9, 9))
    for y, x, weight in cells.evaluate_all(READ_HEATMAP_CELLS):
        rendered_weights[y // CELL_SIZE, x // CELL_SIZE] = weight

    source = report_page.inner_text("#attention bdi")
    ((output,),) = trained_run.search([source], attention=True)
    rendered_weights = rendered_weights[: len(output.attention), : len(source) + 1]
    assert_close(rendered_weights, output.attention, tolerance=0.011)


def test_report_escapes_user_text(markup_page, multi_seed_run):
    assert markup_page.locator("script, img, td b").count() == 0
    assert markup_page.title() == multi_seed_run.directory.path.name
    cells = markup_page.locator("#worst td").all_text_contents()
    assert {MARKUP, *NON_LATIN_PAIR} <= {cell.replace("␣", " ") for cell in cells}
    assert "<b>.tsv" in markup_page.inner_text("p")


def test_report_labels_are_text_and_not_clipped(markup_page):
    assert {"中", "文"} <= set(markup_page.locator(".heatmap text").all_text_contents())
    assert markup_page.locator("svg text").evaluate_all(FIND_CLIPPED_LABELS) == []


def test_report_plots_train_and_dev_loss_of_each_seed(markup_page):
    assert markup_page.locator("#curves figure").first.locator("polyline").count() == 2 * 3


def test_report_of_unfinished_run_shows_curves(copied_run):
    Path("run/results.json").unlink()
    html = seq2seq_jax.write_report("run").read_text("utf-8")
    assert "has not finished" in html
    assert "<polyline" in html


def test_write_report_rejects_non_html_path(copied_run):
    with pytest.raises(UserError, match=r"must end in \.html"):
        seq2seq_jax.write_report("run", "run/settings.json")
