"""Settings for small string transduction datasets, for `Experiment.choose` and `members`.

The constants were tuned on dev data at 100 and at 1,000 examples. Power laws interpolate them.
"""

from typing import Any

from seq2seq_jax.data.profile import DataProfile

MAX_EXAMPLE_COUNT = 3_000
MAX_TEXT_LENGTH = 60
# From this fraction of unchanged pairs on, the task is treated as text normalization.
MIN_UNCHANGED_FRACTION = 0.3


def edits_for(profile: DataProfile, new_stems: bool = False) -> dict[str, Any]:
    """Returns the settings of an edit transducer, scaled to the size of the training data.

    Args:
        profile: The profile of the training pairs.
        new_stems: Whether to also train on synthetic stems. That suits inflection, where a word's
            ending determines the output more than its stem does.

    Returns:
        Overrides by path. It is empty for over 3,000 pairs, or texts of over 60 characters.
    """
    overrides = _choose_rnn_edit_settings(profile, new_stems)
    if overrides and profile.respelled and _is_normalization_task(profile, new_stems):
        # In spelling normalization, a character depends on little but its neighbors.
        overrides |= {
            "model.encoder": "convolutional",
            "model.decoder": "plain",
            "model.dropout": 0.2,
        }
    return overrides


def members_for(profile: DataProfile, new_stems: bool = False) -> list[dict[str, Any]]:
    """Returns the settings of two ensemble members: an edit transducer and a pointer-generator.

    Args:
        profile: The profile of the training pairs.
        new_stems: As for `edits_for`.

    Returns:
        Each member's overrides by path. It is empty wherever the result of `edits_for` is.
    """
    base_overrides = _choose_rnn_edit_settings(profile, new_stems)
    if not base_overrides:
        return []
    attention_overrides = base_overrides | {
        "model.head": None,
        "model.encoder": "rnn",
        "model.decoder": "attention",
        "model.bridge": True,
        "model.input_feeding": False,
        "model.masking": 0.0,
        "model.backwards": False,
        # This model has to learn to copy, which takes more steps and more synthetic stems.
        "train.steps": 2 * base_overrides["train.steps"],
        "train.eval_every": 2 * base_overrides["train.eval_every"],
    }
    if new_stems:
        attention_overrides["data.new_stems"] = round(1.4 * base_overrides["data.new_stems"], 2)
    return [edits_for(profile, new_stems), attention_overrides]


def _is_normalization_task(profile: DataProfile, new_stems: bool) -> bool:
    return profile.unchanged >= MIN_UNCHANGED_FRACTION and not new_stems


def _choose_rnn_edit_settings(profile: DataProfile, new_stems: bool) -> dict[str, Any]:
    """Returns the overrides for an edit transducer with an RNN encoder, if one suits the data."""
    has_character_pairs = not profile.what
    if (
        profile.examples > MAX_EXAMPLE_COUNT
        or profile.length > MAX_TEXT_LENGTH
        or not has_character_pairs
    ):
        return {}
    scale = max(profile.examples / 100, 1)
    step_count = int(round(600 * scale**0.4, -2))
    regularization = round(0.5 * scale**-0.22, 2)
    overrides: dict[str, Any] = {
        "model.head": "edit",
        "model.decoder": "context",
        "model.bridge": False,
        "model.copy": True,
        "model.hidden": 128,
        "model.embedding": 48,
        "model.dropout": 0.2,
        "model.masking": 0.05,
        # The transducer is most accurate when it starts at the end of the word that changes.
        "model.backwards": profile.suffixing,
        "train.optimizer": "muon",
        "train.learning_rate": 0.01,
        "train.weight_decay": regularization,
        "train.steps": step_count,
        "train.eval_every": step_count // 4,
        "train.batch_size": round(20 * scale**0.2),
        "data.decompose_case": True,
    }
    if _is_normalization_task(profile, new_stems):
        # Most edits are exceptions, which a larger model would learn as rules.
        step_count = max(step_count // 5, 300)
        overrides |= {
            "model.hidden": 64,
            "model.dropout": 0.5,
            "model.masking": 0.15,
            "model.backwards": False,
            "train.steps": step_count,
            "train.eval_every": step_count,
        }
        if profile.mixed_case:
            overrides["data.match_case"] = 0.8
    if new_stems:
        overrides["data.new_stems"] = regularization
    return overrides
