"""The training jobs behind each row of docs/results.md, and the text that reports them."""

import random
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from seq2seq_jax import Run
from seq2seq_jax.data import downloads
from seq2seq_jax.experiment import find_experiment

G2P_VARIANTS = list(find_experiment("g2p")[1].variants)
G2P_LANGUAGES = [name for name in G2P_VARIANTS if not name.endswith("_low")]
INFLECTION_LANGUAGES = (
    *("english", "finnish", "german", "turkish"),
    *("georgian", "hebrew", "irish", "polish"),
)
# The experiments of each row that is a mean over languages. Each also has a row ROW_ensemble.
MULTILINGUAL_ROWS = {
    "g2p": [f"g2p:{name}" for name in G2P_LANGUAGES],
    "g2p_low": [f"g2p:{name}" for name in G2P_VARIANTS if name not in G2P_LANGUAGES],
    "inflection_low": [f"inflection:{name}_low" for name in INFLECTION_LANGUAGES],
    "inflection_medium": [f"inflection:{name}_medium" for name in INFLECTION_LANGUAGES],
}
ENSEMBLE_SIZE = 4
REVERSE_SEED_COUNT = 10
NORMALIZATION_CORPORA = {"ridges": "german-ridges", "gaj": "slovene-goo300k-gaj"}
NORMALIZATION_LINE_COUNTS = {"train": 1_000, "dev": 500, "test": None}
QUATRAIN = re.compile(r"(\w{5}，\w{5}。){2}|(\w{7}，\w{7}。){2}")


class TrainingJob(NamedTuple):
    directory_name: str
    flags: list[str]

    @classmethod
    def from_experiment(
        cls, experiment: str, suffix: str = "0", flags: Sequence[str] = ()
    ) -> TrainingJob:
        directory_name = f"{experiment.replace(':', '_')}_{suffix}"
        return cls(directory_name, [f"--experiment={experiment}", *flags])


def list_jobs(row_name: str, runs_directory: Path) -> list[TrainingJob]:
    if row_name == "reverse":
        return [
            TrainingJob.from_experiment("reverse", suffix=str(seed), flags=[f"--seed={seed}"])
            for seed in range(REVERSE_SEED_COUNT)
        ]
    if row_name in NORMALIZATION_CORPORA:
        return [_prepare_normalization_job(row_name, runs_directory)]
    if row_name.endswith("_ensemble"):
        return [
            TrainingJob.from_experiment(
                experiment, suffix="ensemble", flags=[f"--ensemble={ENSEMBLE_SIZE}"]
            )
            for experiment in MULTILINGUAL_ROWS[row_name.removesuffix("_ensemble")]
        ]
    experiments = MULTILINGUAL_ROWS.get(row_name, [row_name])
    return [TrainingJob.from_experiment(experiment) for experiment in experiments]


def _prepare_normalization_job(row_name: str, runs_directory: Path) -> TrainingJob:
    """Writes the splits of a historical spelling corpus, and returns the job that reads them."""
    runs_directory.mkdir(parents=True, exist_ok=True)
    flags = ["--columns=source:1,target:2"]  # A few rows have a third cell.
    for split, line_count in NORMALIZATION_LINE_COUNTS.items():
        corpus = downloads.fetch(f"histnorm/{NORMALIZATION_CORPORA[row_name]}.{split}.txt", None)
        lines = corpus.read_bytes().splitlines(keepends=True)
        split_file = runs_directory.resolve() / f"{row_name}_{split}.tsv"
        split_file.write_bytes(b"".join(lines[:line_count]))
        flags.append(f"--{split}={split_file}")
    return TrainingJob(row_name, flags)


def format_result(row_name: str, runs: Sequence[Run]) -> str:
    """Returns the result cell of a row, given the finished runs of its jobs."""
    base_name = row_name.removesuffix("_ensemble")
    if base_name in MULTILINGUAL_ROWS:
        return _format_language_mean(MULTILINGUAL_ROWS[base_name], runs)
    if row_name == "reverse":
        return _format_reverse(runs)
    (run,) = runs
    if row_name.startswith("forecast"):
        return _format_forecast(run)
    return _ROW_FORMATTERS.get(row_name, _format_metrics)(run)


def _format_metrics(run: Run) -> str:
    """Formats the first metric with its confidence interval, and then the others."""
    first_metric, *other_metrics = run.settings.train.metrics
    low, high = run.results["intervals"][first_metric]
    texts = [f"{first_metric} **{run.results[first_metric]:.2f}** ({low:.1f} to {high:.1f})"]
    texts += [f"{name} {run.results[name]:.2f}" for name in other_metrics]
    return ", ".join(texts)


def _format_reverse(runs: Sequence[Run]) -> str:
    """Formats the worst seed's accuracy on the test split, and on strings of 1,000 digits."""
    long_accuracies = []
    for run in runs:
        rng = random.Random(f"long {run.settings.seed}")
        sources = ["".join(rng.choices("123456789", k=1_000)) for _ in range(200)]
        results = run.evaluate([(digits, digits[::-1]) for digits in sources])
        long_accuracies.append(results["exact_match"])
    test_accuracy = min(run.results["exact_match"] for run in runs)
    return f"exact_match **{test_accuracy:.2f}**; at length 1,000, **{min(long_accuracies):.2f}**"


def _format_autoencoder(run: Run) -> str:
    accuracies = ", ".join(
        f"{length}: {metrics['exact_match']:.0f}"
        for length, metrics in run.results["by_length"].items()
    )
    return f"{_format_metrics(run)}; by length {accuracies}"


def _format_language_mean(experiments: Sequence[str], runs: Sequence[Run]) -> str:
    """Formats the mean and each language's accuracy or, for G2P, word error rate."""
    values = {}
    for experiment, run in zip(experiments, runs, strict=True):
        language = re.sub(r".*:|_low$|_medium$", "", experiment)
        accuracy = run.results["exact_match"]
        values[language] = 100 - accuracy if experiment.startswith("g2p") else accuracy
    per_language = ", ".join(f"{language} {value:.1f}" for language, value in values.items())
    return f"**{statistics.mean(values.values()):.2f}**; {per_language}"


def _format_normalization(run: Run) -> str:
    results = run.results
    baselines = ", ".join(
        f"{name} {metrics['exact_match']:.2f}" for name, metrics in results["baselines"].items()
    )
    unseen_accuracy = results["overlap"]["unseen"]["exact_match"]
    return (
        f"**{results['exact_match']:.2f}**; {baselines}; on unseen words {unseen_accuracy:.2f}; "
        f"calibration error {results['calibration_error']:.3f}"
    )


def _format_cmudict(run: Run) -> str:
    min_accuracy, max_accuracy = run.results["intervals"]["exact_match"]
    word_error_rate = 100 - run.results["exact_match"]
    return (
        f"**{word_error_rate:.2f}** ({100 - max_accuracy:.1f} to {100 - min_accuracy:.1f}), "
        f"phones {run.results['symbol_error_rate']:.2f}"
    )


def _format_loss(run: Run) -> str:
    return f"**{run.results['loss']:.3f}**"


def _format_forecast(run: Run) -> str:
    results = run.results
    metric = run.settings.train.metrics[0]
    decimals = 3 if metric == "mase" else 4
    low, high = results["intervals"][metric]
    model_text = f"{metric} **{results[metric]:.{decimals}f}** ({low:.3f} to {high:.3f})"
    if metric == "mase":
        model_text += f" and smape **{results['smape']:.2f}**"
    baseline_texts = []
    for name, metrics in results["baselines"].items():
        text = f"{name} {metrics[metric]:.{decimals}f}"
        if metric == "mase":
            text += f" and smape {metrics['smape']:.2f}"
        baseline_texts.append(text)
    return (
        f"{model_text}; {', '.join(baseline_texts)}; "
        f"{results['correction']:.0%} of the correction is kept; "
        f"the {results['interval']:.0%} interval covers {results['coverage']:.1%}"
    )


def _format_poem(run: Run) -> str:
    """Formats how many generated poems are quatrains, use a keyword, and copy the training data."""
    _, experiment = find_experiment("poem")
    train, _, test = experiment.load_default_data(run.settings.data.seed)
    sources = [source for source, _ in test or ()]
    poems = run.predict(sources)
    train_poems = {poem for _, poem in train}
    train_lines = {line for poem in train_poems for line in re.findall(r"\w+", poem)}

    def format_percentage(matches: Iterable[object]) -> str:
        return f"{100 * statistics.mean(bool(match) for match in matches):.1f}%"

    def format_keyword_usage(keyword_lists: Sequence[str]) -> str:
        return format_percentage(
            any(keyword in poem for keyword in keywords.split())
            for keywords, poem in zip(keyword_lists, poems, strict=True)
        )

    shuffled_sources = random.Random(0).sample(sources, len(sources))
    well_formed = format_percentage(QUATRAIN.fullmatch(poem) for poem in poems)
    copied = format_percentage(poem in train_poems for poem in poems)
    with_copied_line = format_percentage(
        train_lines.intersection(re.findall(r"\w+", poem)) for poem in poems
    )
    return (
        f"well formed **{well_formed}**; use a keyword **{format_keyword_usage(sources)}** "
        f"(shuffled keywords {format_keyword_usage(shuffled_sources)}); "
        f"copied **{copied}** (with a copied line {with_copied_line})"
    )


_ROW_FORMATTERS: dict[str, Callable[[Run], str]] = {
    "autoencoder": _format_autoencoder,
    "cmudict": _format_cmudict,
    "lm": _format_loss,
    "poem": _format_poem,
    **dict.fromkeys(NORMALIZATION_CORPORA, _format_normalization),
}
