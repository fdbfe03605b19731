"""The files that depend on a run's weights: test results, the metrics log and the export."""

import contextlib
import itertools
import json
import re
import threading
from pathlib import Path
from typing import Any

import msgspec

from seq2seq_jax.log import log
from seq2seq_jax.metrics.example_results import ExampleResults, ScoredExample
from seq2seq_jax.runs.directory import (
    COMMITTED_MARKER,
    COUNTS_FILE,
    EXPORT_DIRECTORY,
    LOOK_UP_FILE,
    MEMBER_PREFIXES,
    METRICS_FILE,
    OUTPUTS_FILE,
    PENDING_DIRECTORY,
    REPORT_FILE,
    RESULTS_FILE,
    RunDirectory,
)

Results = dict[str, Any]  # The content of results.json.
INITIAL_WEIGHTS = "initial_weights"  # The name of a fine-tuned run's baseline.

_EXPORTED_MODEL_NAME = re.compile(r"(search|member_\d+)\.(jax|onnx)")
# Members that train in parallel threads share their ensemble's export.
_ARCHIVE_LOCK = threading.Lock()


def read_results(directory: RunDirectory) -> Results:
    """Returns results.json. It is empty until training ends, and after a member is retrained."""
    for prefix in MEMBER_PREFIXES:
        if any(directory.path.glob(f"{prefix}*/{PENDING_DIRECTORY}/{COMMITTED_MARKER}")):
            return {}
    content = directory.read_optional_file(RESULTS_FILE)
    with directory.annotate_read_errors(RESULTS_FILE):
        return msgspec.json.decode(content or b"{}", type=dict)


def write_results(
    directory: RunDirectory, results: Results, example_results: ExampleResults
) -> None:
    """Writes the test's outputs, and then results.json, which marks the run as finished."""
    is_overlap_unknown = "overlap" in results and results["overlap"] is None
    rows = msgspec.to_builtins(example_results.examples)
    for row in rows:
        if is_overlap_unknown:
            del row["seen"]
        if not row.get("group"):
            row.pop("group", None)
    directory.write_jsonl(OUTPUTS_FILE, rows)
    directory.write_file(COUNTS_FILE, json.dumps(example_results.counts) + "\n")
    directory.write_json(RESULTS_FILE, results)


def read_test_outputs(directory: RunDirectory) -> ExampleResults | None:
    """Returns the per-example results of the test, or None if they are missing or truncated."""
    results = read_results(directory)
    has_files = all((directory.path / name).exists() for name in (OUTPUTS_FILE, COUNTS_FILE))
    if not (results and has_files):
        return None
    outputs_json = directory.read_optional_file(OUTPUTS_FILE)
    counts_json = directory.read_optional_file(COUNTS_FILE)
    with directory.annotate_read_errors(OUTPUTS_FILE), contextlib.suppress(msgspec.DecodeError):
        examples = msgspec.json.Decoder(ScoredExample).decode_lines(outputs_json)
        counts = msgspec.json.decode(counts_json, type=dict[str, list[list[float]]])
        # Only a run that decodes text has "by_length", and a row for each example.
        expected_count = results["count"] if "by_length" in results else 0
        if len(examples) == expected_count:
            return ExampleResults(examples, counts)
    log.warning(
        f"{OUTPUTS_FILE} or {COUNTS_FILE} in {directory} is incomplete, so the run must be tested "
        "again"
    )
    return None


def read_metrics_log(directory: RunDirectory) -> list[dict[str, Any]]:
    """Returns the rows that training has logged so far, and warns if the log is truncated."""
    content = directory.read_optional_file(METRICS_FILE)
    with directory.annotate_read_errors(METRICS_FILE):
        rows = [json.loads(line) for line in content.splitlines()]
    last_logged_step = rows[-1]["step"] if rows else 0
    step_count = read_results(directory).get("steps", 0)
    if last_logged_step < step_count:
        log.warning(
            f"{METRICS_FILE} in {directory} ends at step {last_logged_step:,} of {step_count:,}"
        )
    return rows


def delete_results(directory: RunDirectory) -> None:
    """Deletes the results of a run, and of its ensemble, before the weights change."""
    for name in (RESULTS_FILE, OUTPUTS_FILE, COUNTS_FILE, LOOK_UP_FILE, REPORT_FILE):
        (directory.path / name).unlink(missing_ok=True)
    directory.upload()
    ensemble = directory.find_ensemble()
    if ensemble:
        delete_results(ensemble)


def archive_export(directory: RunDirectory) -> None:
    """Renames the export of a run, and of its ensemble, because the best weights have changed.

    The export is kept, since it may be the only remaining copy of the earlier weights.
    """
    export_path = directory.location / EXPORT_DIRECTORY
    with _ARCHIVE_LOCK:
        if _is_export(export_path):
            names = (f"old_{EXPORT_DIRECTORY}_{number}" for number in itertools.count(1))
            archive_name = next(name for name in names if not (directory.location / name).exists())
            with directory.annotate_write_errors(archive_name):
                export_path.rename(directory.location / archive_name)
            log.warning(f"the export in {directory} has earlier weights, and is now {archive_name}")
    ensemble = directory.find_ensemble()
    if ensemble:
        archive_export(ensemble)


def _is_export(path: Path) -> bool:
    return any(_EXPORTED_MODEL_NAME.fullmatch(file.name) for file in path.glob("*.*"))
