"""Runs a study of docs/studies.md, and writes its table into that page.

    python scripts/studies.py lengths

After an interruption, the same command resumes.
"""

import argparse
import functools
import json
import random
import re
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
from markdown_tables import format_table
from reproduce import run_job
from result_rows import G2P_LANGUAGES, INFLECTION_LANGUAGES, list_jobs

import seq2seq_jax
from seq2seq_jax import Run
from seq2seq_jax.cli.process import configure_cpu_training
from seq2seq_jax.data import downloads
from seq2seq_jax.metrics.significance import SeedSummary
from seq2seq_jax.models.factory import BUILTIN_FACTORIES
from seq2seq_jax.runs.directory import RunDirectory
from seq2seq_jax.runs.metadata import find_split_file
from seq2seq_jax.runs.results import Results, read_results

PAGE = Path(__file__).parents[1] / "docs/studies.md"
SEED_COUNT = 5

TEST_LENGTHS = (10, 20, 25, 30, 40, 100, 200)
STRINGS_PER_LENGTH = 100
LENGTH_SCHEDULE = {
    "train.epochs": 2,
    "train.eval_every": 400,
    "train.patience": 0,
    "train.max_buckets": 6,
    "train.warmup": 50,
}
LENGTH_RNN = {"model.bidirectional": True, "forcing.schedule": "linear", "forcing.final": 0.75}
LENGTH_MODELS: dict[str, dict[str, Any]] = {
    "context vector": LENGTH_RNN | {"model.decoder": "context"},
    **{name: LENGTH_RNN | {"model.attention": name} for name in BUILTIN_FACTORIES["attention"]},
    "Transformer": {
        "model.encoder": "transformer",
        "model.decoder": "transformer",
        "model.embedding": 64,
        "model.encoder_layers": 2,
        "model.decoder_layers": 2,
        "model.feed_forward": 128,
        "train.learning_rate": 0.003,
        "forcing.schedule": "constant",
    },
}
# At the experiment's learning rate, these two stay inaccurate on dev.
LENGTH_MODELS["general"]["train.learning_rate"] = 0.005
LENGTH_MODELS["multi_head"]["train.learning_rate"] = 0.005

SEARCHES: dict[str, dict[str, Any]] = {
    "greedy": {"beam": 1},
    "beam 5": {"beam": 5},
    "exact": {"search": "exact"},
}
ERROR_TYPES = ("search", "model", "undecided", "missed", "lucky")


def train_seeds(
    experiment: str, workdir: Path, settings: dict[str, Any], init_from: Path | None = None
) -> Run:
    jax.clear_caches()
    return seq2seq_jax.train(
        experiment, workdir=workdir, seeds=SEED_COUNT, settings=settings, init_from=init_from
    )


def load_or_compute[Value](cache_file: Path, compute: Callable[[], Value]) -> Value:
    """Caches the result of `compute` as JSON, so that a resumed study skips it."""
    if not cache_file.exists():
        cache_file.write_text(json.dumps(compute()))
    return json.loads(cache_file.read_text())


def format_mean(values: Sequence[float], decimals: int = 1) -> str:
    """Formats the mean of per-seed percentages, with its 95% confidence interval."""
    summary = SeedSummary.from_values("exact_match", values)
    low, high = summary.interval
    if low == high:
        return f"{summary.mean:.{decimals}f}"
    return f"{summary.mean:.{decimals}f} ({low:.{decimals}f} to {high:.{decimals}f})"


def measure_accuracy_by_length(experiment: str, model: str, workdir: Path) -> list[list[float]]:
    """Trains `model`, and returns each seed's exact match at each of `TEST_LENGTHS`."""
    run = train_seeds(experiment, workdir, settings=LENGTH_SCHEDULE | LENGTH_MODELS[model])
    rng = random.Random("lengths")
    accuracies_by_length = []
    for length in TEST_LENGTHS:
        sources = ["".join(rng.choices("123456789", k=length)) for _ in range(STRINGS_PER_LENGTH)]
        targets = [source[::-1] for source in sources] if experiment == "reverse" else sources
        accuracies = []
        for member in run.members:
            pairs = zip(member.predict(sources), targets, strict=True)
            accuracies.append(100 * statistics.mean(output == target for output, target in pairs))
        accuracies_by_length.append(accuracies)
    return accuracies_by_length


def run_length_study(runs_directory: Path) -> str:
    tables = []
    for title, experiment in (("Reversing", "reverse"), ("Copying", "reverse:copy")):
        rows = []
        for model in LENGTH_MODELS:
            workdir = runs_directory / f"{title}_{model}".lower().replace(" ", "_")
            accuracies_by_length = load_or_compute(
                workdir / "lengths.json",
                functools.partial(measure_accuracy_by_length, experiment, model, workdir),
            )
            label = f"`{model}`" if model in BUILTIN_FACTORIES["attention"] else model
            cells = [format_mean(accuracies, decimals=0) for accuracies in accuracies_by_length]
            rows.append([label, *cells])
        tables.append(format_table([title, *TEST_LENGTHS], rows))
    return "\n\n".join(tables)


def run_forcing_study(runs_directory: Path) -> str:
    base_workdir = runs_directory / "g2p_fre"
    train_seeds("g2p:fre", base_workdir, settings={})
    workdirs = {"teacher forcing": base_workdir}
    for schedule in ("linear", "exponential", "inverse_sigmoid"):
        workdirs[f"`{schedule}`"] = runs_directory / f"g2p_fre_{schedule}"
        train_seeds("g2p:fre", workdirs[f"`{schedule}`"], settings={"forcing.schedule": schedule})
    workdirs["minimum risk"] = runs_directory / "g2p_fre_risk"
    train_seeds(
        "g2p:fre",
        workdirs["minimum risk"],
        settings={"risk.reward": "edit_distance"},
        init_from=base_workdir,
    )

    rows = []
    comparison = seq2seq_jax.compare(workdirs.values())
    for (label, workdir), comparison_row in zip(workdirs.items(), comparison.rows, strict=True):
        results = read_results(RunDirectory(workdir))
        difference = comparison_row.difference
        difference_cell = ""
        if difference and difference.interval:
            low, high = difference.interval
            difference_cell = f"{difference.value:+.1f} ({low:+.1f} to {high:+.1f})"
        rows.append(
            [
                label,
                f"{results['dev']['exact_match']:.1f}",
                format_mean(results["over_seeds"]["exact_match"]["each"]),
                difference_cell,
                f"{difference.p:.2f}" if difference else "",
                format_mean(results["over_seeds"]["symbol_error_rate"]["each"], decimals=2),
            ]
        )
    return format_table(["Training", "Dev", "Test", "Difference", "p", "Phone error rate"], rows)


def evaluate_searches(workdir: Path) -> dict[str, list[Results]]:
    """Trains the search study's model, and returns each seed's results under each search."""
    run = train_seeds("inflection:german_medium", workdir, settings={"model.head": "auto"})
    test_file = find_split_file(run.directory, "test")
    assert test_file is not None
    return {
        name: [member.evaluate_file(test_file, errors=True, **options)[0] for member in run.members]
        for name, options in SEARCHES.items()
    }


def run_search_study(runs_directory: Path) -> str:
    workdir = runs_directory / "inflection"
    results_by_search = load_or_compute(
        workdir / "searches.json", functools.partial(evaluate_searches, workdir)
    )
    greedy_accuracies = [results["exact_match"] for results in results_by_search["greedy"]]
    rows = []
    for name, seed_results in results_by_search.items():
        accuracies = [results["exact_match"] for results in seed_results]
        gain_cell = ""
        if name != "greedy":
            pairs = zip(accuracies, greedy_accuracies, strict=True)
            gain = SeedSummary.from_values("difference", [ours - greedy for ours, greedy in pairs])
            low, high = gain.interval
            gain_cell = f"{gain.mean:+.2f} ({low:+.2f} to {high:+.2f})"
        error_cells = [
            f"{statistics.mean(results['errors'][error_type] for results in seed_results):g}"
            for error_type in ERROR_TYPES
        ]
        rows.append([name, format_mean(accuracies), gain_cell, *error_cells])
    header = ["Search", "Exact match", "Over greedy", *map(str.title, ERROR_TYPES)]
    return format_table(header, rows)


def train_result_row(row_name: str, runs_directory: Path) -> list[Run]:
    """Returns the runs of a row of docs/results.md, which are shared with reproduce.py."""
    shared_directory = runs_directory.parent / "reproduce"
    return [run_job(job, shared_directory).run for job in list_jobs(row_name, shared_directory)]


def run_ensemble_study(runs_directory: Path) -> str:
    ensembles = train_result_row("g2p_ensemble", runs_directory)
    error_rates = {}
    for language, ensemble in zip(G2P_LANGUAGES, ensembles, strict=True):
        runs = {member.settings.model.display_name: member for member in ensemble.members}
        runs["the ensemble"] = ensemble
        error_rates[language] = {
            model: 100 - run.results["exact_match"] for model, run in runs.items()
        }

    models = list(error_rates[G2P_LANGUAGES[0]])
    rows = [
        [language, *(f"{rates[model]:.1f}" if model in rates else "" for model in models)]
        for language, rates in error_rates.items()
    ]
    complete_rows = [rates for rates in error_rates.values() if list(rates) == models]
    means = [statistics.mean(rates[model] for rates in complete_rows) for model in models]
    label = f"**mean of the {len(complete_rows)} full rows**"
    rows.append([label, *(f"**{mean:.2f}**" for mean in means)])
    return format_table(["Language", *models], rows)


def train_low_resource_inflection(workdir: Path, settings: dict[str, Any]) -> list[Results]:
    """Returns each language's results from 100 examples. Its files must be downloaded already."""
    data_directory = downloads.fetch("conll2017_inflection/english-dev", None).parent
    seq2seq_jax.train_groups(
        "inflection",
        train=data_directory / "{}-train-low",
        dev=data_directory / "{}-dev",
        test=data_directory / "{}-uncovered-test",
        settings=settings,
        workdir=workdir,
    )
    return [read_results(RunDirectory(workdir / language)) for language in INFLECTION_LANGUAGES]


def run_little_data_study(runs_directory: Path) -> str:
    ensembles = train_result_row("inflection_low_ensemble", runs_directory)
    results_by_model = {
        "Attention, as for 10,000 examples": train_low_resource_inflection(
            runs_directory / "attention", {"model.head": "auto"}
        ),
        "Edit transducer, forwards": train_low_resource_inflection(
            runs_directory / "edits", {"data.new_stems": 0, "model.backwards": False}
        ),
    }
    members = [member for ensemble in ensembles for member in ensemble.members]
    for direction, is_backwards in (("forwards", False), ("backwards", True)):
        for architecture, head in (("Attention", None), ("Edit transducer", "edit")):
            results_by_model[f"{architecture}, {direction}, with synthetic stems"] = [
                member.results
                for member in members
                if member.settings.model.head == head
                and member.settings.model.backwards == is_backwards
            ]
    results_by_model["The ensemble of those four"] = [ensemble.results for ensemble in ensembles]

    rows = [
        [
            model,
            f"{statistics.mean(results['dev']['exact_match'] for results in all_results):.1f}",
            f"{statistics.mean(results['exact_match'] for results in all_results):.1f}",
            f"{statistics.mean(results['calibration_error'] for results in all_results):.3f}",
        ]
        for model, all_results in results_by_model.items()
    ]
    return format_table(["Model", "Dev", "Test", "Calibration error"], rows)


STUDIES = {
    "lengths": run_length_study,
    "forcing": run_forcing_study,
    "search": run_search_study,
    "ensemble": run_ensemble_study,
    "little_data": run_little_data_study,
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs a study of docs/studies.md.")
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--runs", type=Path, default=Path("runs/studies"))
    arguments = parser.parse_args()
    configure_cpu_training(
        seed_count=SEED_COUNT, is_heterogeneous=arguments.study in ("ensemble", "little_data")
    )
    table = STUDIES[arguments.study](arguments.runs)
    print(table)
    old_table = re.compile(rf"(?s)(?<=<!-- {arguments.study} -->\n).*?(?=<!-- end -->)")
    page = old_table.sub(lambda _: f"{table}\n", PAGE.read_text("utf-8"), count=1)
    PAGE.write_text(page, "utf-8")


if __name__ == "__main__":
    main()
