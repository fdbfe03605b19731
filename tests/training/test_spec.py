"""An experiment chooses its model from the data, unless the user has chosen one."""

import random
from pathlib import Path

import pytest

import seq2seq_jax
from seq2seq_jax import DataProfile
from seq2seq_jax.data.examples import Example
from seq2seq_jax.training.spec import TrainSpec
from tests.support import PAIRS, TINY_SETTINGS

RANDOM = random.Random(0)
STEMS = sorted({"".join(RANDOM.choices("abdeiklmu", k=5)) for _ in range(120)})
PLURALS = [(stem, stem + "s") for stem in STEMS]
UNCHANGED_STEMS = [(stem, stem) for stem in STEMS]


def compute_profile(pairs):
    return DataProfile.from_pairs([Example.from_source(source, target) for source, target in pairs])


def choose_overrides(pairs, settings=None):
    spec = TrainSpec.from_arguments(train=pairs, settings=settings)
    return spec.choose_auto_overrides(compute_profile(pairs))


def test_profile_measures_monotonic_overlap():
    profile = compute_profile([("Abcd\tPL", "abxd"), ("ef", "efgh")])
    assert profile == (2, 4, 5 / 8, 2 / 8, True, 0, False, 8 / 6, "", False)
    profile = compute_profile([("do", "undo"), ("Ab", "ab")])
    assert (profile.suffixing, profile.unchanged) == (False, 0.5)


@pytest.mark.parametrize(
    "pairs",
    [
        PAIRS,
        [(stem, stem[::-1]) for stem in STEMS],
        [(stem, "".join(sorted(stem))) for stem in STEMS],
        [(f"{day} March 1987", f"1987-03-{day}") for day in range(10, 30)],
        PLURALS * 30,
        [(stem * 20, stem * 20) for stem in STEMS],
    ],
    ids=["short reversed", "reversed", "sorted", "dates", "many", "long"],
)
def test_non_monotonic_or_large_data_keeps_default_model(pairs):
    assert not choose_overrides(pairs)


def test_respelling_selects_convolutional_encoder():
    respellings = [(stem.replace("i", "y"), stem) for stem in STEMS]
    assert choose_overrides(UNCHANGED_STEMS + respellings)["model.encoder"] == "convolutional"


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        ([("haus", "Haus"), ("Baum", "Baum")], 0.8),
        ([("haus", "Haus"), ("baum", "Baum")], None),  # Capitals can only be predicted.
        ([("Haus", "Haus"), ("Baum", "baum")], None),
    ],
)
def test_case_augmentation_is_selected_only_for_inconsistent_capitals(pairs, expected):
    assert choose_overrides(UNCHANGED_STEMS + pairs).get("data.match_case") == expected


@pytest.mark.parametrize("inflect", ["{}ing".format, "ge{}test".format, str.upper])
def test_affixes_and_case_changes_keep_recurrent_encoder(inflect):
    # An affix may be longer than a convolution's receptive field.
    overrides = choose_overrides(UNCHANGED_STEMS + [(inflect(stem), stem) for stem in STEMS])
    assert overrides["model.head"] == "edit"
    assert "model.encoder" not in overrides


def test_architecture_override_disables_selection():
    assert choose_overrides(PLURALS)["model.head"] == "edit"
    assert not choose_overrides(PLURALS, {"model.attention": "dot"})
    assert not choose_overrides(PLURALS, {"model.head": "auto"})


def test_user_overrides_take_precedence_over_selection():
    overrides = choose_overrides(PLURALS, {"train.epochs": 2, "model.hidden": 8})
    assert "train.steps" not in overrides
    assert "model.hidden" not in overrides


def test_selected_edit_model_copies_unseen_symbols_and_is_kept_on_resume(capsys, monkeypatch):
    settings = TINY_SETTINGS | {
        "model.cell": "rnn",
        "train.optimizer": "adam",
        "train.steps": 100,
        "data.features": True,
    }
    rows = [(*pair, "N;PL") for pair in PLURALS]
    run = seq2seq_jax.train(train=rows, workdir="run", settings=settings)
    stderr = capsys.readouterr().err
    assert "the experiment chooses model.head=edit" in stderr
    assert "in order: the edit decoder" in stderr
    assert (run.settings.model.head, run.settings.model.hidden) == ("edit", 16)

    ((output,),) = run.search(["żółw8\tN;PL"], attention=True)
    assert output.text == "żółw8s"
    assert output.attention[:2].argmax(axis=1).tolist() == [0, 1]
    (edits,) = run.align(["mila\tN;PL"], ["milas"])
    assert " ".join(map(str, edits)) == "m i l a +s"
    seq2seq_jax.plot_attention(run, "mila\tN;PL", "a.svg")
    assert "PL" not in Path("a.svg").read_text("utf-8").split("</metadata>")[1]

    monkeypatch.setattr("seq2seq_jax.experiment.edits_for", lambda _: {})
    assert seq2seq_jax.train(train=rows, workdir="run", settings=settings).results == run.results


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, 2),
        ({"data.target_tokens": "char"}, 0),
        ({"data.target_tokens": "char", "decode.no_repeat": 9}, 9),
    ],
)
def test_experiment_no_repeat_applies_only_to_its_token_unit(overrides, expected):
    spec = TrainSpec.from_arguments("summarize", settings=overrides | {"model.copy": False})
    assert spec.settings.decode.no_repeat == expected
