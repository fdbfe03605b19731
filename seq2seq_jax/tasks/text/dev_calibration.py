"""What is fitted on dev after training: the confidence calibration, and whether to look up."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.splits import KeyFunction
from seq2seq_jax.log import log
from seq2seq_jax.metrics.calibration import Calibration
from seq2seq_jax.metrics.example_results import ScoredExample
from seq2seq_jax.metrics.sequence import count_exact_matches
from seq2seq_jax.metrics.statistics import SymbolSplitter
from seq2seq_jax.runs.directory import LOOK_UP_FILE, RunDirectory

# The targets of each source, best first.
Lexicon = Mapping[str, Sequence[str]]

# Lookup must gain this many dev examples. One is too few to justify storing the training pairs.
_MIN_LOOK_UP_GAIN = 2


def build_lexicon(
    examples: Iterable[Example], get_key: KeyFunction, keys: Container[str] | None = None
) -> Lexicon:
    """Returns each source's targets, by decreasing frequency and then by first occurrence.

    Args:
        examples: The entries. One with an empty source or target is skipped.
        get_key: Maps a source to its key in the lexicon.
        keys: If given, the only keys to keep.
    """
    target_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for example in examples:
        if not (example.source and example.target):
            continue
        key = get_key(example.source)
        if keys is None or key in keys:
            target_counts[key][str(example.target)] += 1
    return {
        key: [target for target, _ in counts.most_common()] for key, counts in target_counts.items()
    }


class DevCalibration(NamedTuple):
    """What a run fitted on dev. The default has neither part, as during training.

    Attributes:
        calibration: Maps the log-probability of an output to the probability that it is correct.
        look_up: The training pairs, if they take precedence over the model.
        look_up_confidence: The smoothed accuracy of `look_up` on dev.
    """

    calibration: Calibration | None = None
    look_up: Lexicon | None = None
    look_up_confidence: float | None = None

    @classmethod
    def fit(
        cls,
        dev: Sequence[ScoredExample],
        log_probs: Sequence[float],
        train: Sequence[Example],
        get_key: KeyFunction,
        split_symbols: SymbolSplitter,
    ) -> DevCalibration:
        """Decides whether lookup beats the model on dev, and calibrates the model on the rest.

        Args:
            dev: The dev examples, with the model's outputs.
            log_probs: The model's log-probability of each of those outputs.
            train: The examples that may be looked up.
            get_key: Maps a source to its key in the lookup table.
            split_symbols: Splits a text into the symbols that are compared.
        """

        def is_correct(output: str, example: ScoredExample) -> int:
            match_count, _ = count_exact_matches(output, example.references, split_symbols)
            return match_count

        is_model_correct = [is_correct(example.output, example) for example in dev]
        dev_keys = [get_key(example.source) for example in dev]
        dev_lexicon = build_lexicon(train, get_key, keys=set(dev_keys))
        seen_indices = [index for index, key in enumerate(dev_keys) if key in dev_lexicon]
        look_up_score = sum(
            is_correct(dev_lexicon[dev_keys[index]][0], dev[index]) for index in seen_indices
        )
        model_score = sum(is_model_correct[index] for index in seen_indices)
        if look_up_score - model_score < _MIN_LOOK_UP_GAIN:
            return cls(Calibration.fit(log_probs, is_model_correct))

        unseen_indices = [index for index, key in enumerate(dev_keys) if key not in dev_lexicon]
        return cls(
            calibration=Calibration.fit(
                [log_probs[index] for index in unseen_indices],
                [is_model_correct[index] for index in unseen_indices],
            ),
            look_up={key: targets[:1] for key, targets in build_lexicon(train, get_key).items()},
            look_up_confidence=(look_up_score + 1) / (len(seen_indices) + 2),  # Laplace smoothing.
        )

    def to_results(self) -> dict[str, Any]:
        """Returns the "tuning" entry of results.json. The lookup table has its own file."""
        return {
            "calibration": self.calibration._asdict() if self.calibration else None,
            "look_up_confidence": self.look_up_confidence,
        }


class DevCalibrationReader:
    """Restores a run's `DevCalibration`, and caches the lookup table that it last read."""

    def __init__(self) -> None:
        self._cache_key: tuple[RunDirectory, float] | None = None
        self._look_up: Lexicon | None = None

    def read(self, directory: RunDirectory, results: Mapping[str, Any]) -> DevCalibration:
        """Returns the calibration in a run's `results`, with any lookup table in `directory`."""
        saved = results.get("tuning", {})
        calibration = Calibration(**saved["calibration"]) if saved.get("calibration") else None
        confidence = saved.get("look_up_confidence")
        if not confidence:
            return DevCalibration(calibration)
        # A different confidence means that further training has replaced the file.
        if self._cache_key != (directory, confidence):
            self._look_up = _read_look_up_table(directory)
            self._cache_key = (directory, confidence)
        return DevCalibration(calibration, self._look_up, confidence)


def _read_look_up_table(directory: RunDirectory) -> Lexicon | None:
    if not (directory.path / LOOK_UP_FILE).exists():  # It may be deleted before a run is shared.
        log.warning(
            f"{directory} has no {LOOK_UP_FILE}, so the model predicts every input, which was less "
            "accurate on dev"
        )
        return None
    look_up: Lexicon = directory.read_json(LOOK_UP_FILE, Lexicon)
    return look_up
