import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import seq2seq_jax
from seq2seq_jax import Run, UserError
from seq2seq_jax.data import disk_sequence
from seq2seq_jax.data.examples import Example
from seq2seq_jax.runs.directory import RunDirectory
from seq2seq_jax.runs.metadata import read_training_hashes
from seq2seq_jax.training.api import TrainArguments, create_job
from seq2seq_jax.training.reverse_run import reverse_overrides
from tests.support import PAIRS, TINY_SETTINGS, snapshot_directory

# The two sides have different letters, so that a run in the wrong direction would be noticed.
UPPER_PAIRS = [(source, target.upper()) for source, target in PAIRS]
MONOLINGUAL = ["ABCAB", "CCABA", "BBBAC", "CABBA"]
SETTINGS = TINY_SETTINGS | {"model.decoder": "attention"}


def create_dataset(reverse_run, monolingual=MONOLINGUAL, **arguments):
    """Returns the data of a new run in "forward", with `reverse_run` as its reverse run."""
    arguments = {"train": UPPER_PAIRS, "settings": SETTINGS, "workdir": "forward"} | arguments
    job = create_job(
        TrainArguments(monolingual=monolingual, reverse=reverse_run.directory.name, **arguments)
    )
    return job.dataset


@pytest.fixture
def translated_lines(monkeypatch):
    """Makes every run lowercase its inputs, and returns those inputs. "HALT" interrupts, once."""
    lines = []
    halt_lines = ["HALT"]

    def search(run, inputs, **options):
        if halt_lines and halt_lines[0] in inputs:
            halt_lines.clear()
            raise KeyboardInterrupt
        lines.extend(inputs)
        return [[SimpleNamespace(text=line.lower(), ended=line != "ENDLESS")] for line in inputs]

    monkeypatch.setattr(Run, "search", search)
    return lines


def test_synthetic_pairs_are_tagged_and_exclude_held_out_texts(trained_run, translated_lines):
    monolingual = ["ABCAB", "", "x Y", "ENDLESS", "A" * 501, "DEV", "CCABA"]
    held_out = {"dev": [("dev", "XY")], "test": [("test", "Z")]}
    dataset = create_dataset(trained_run, monolingual, **held_out)

    assert translated_lines == ["ABCAB", "ENDLESS", "", "CCABA"]
    assert list(dataset.get_lookup_examples()) == list(dataset.pairs)[: len(PAIRS)]
    synthetic_pairs = list(dataset.pairs)[len(PAIRS) :]
    texts = [(example.text, example.target) for example in synthetic_pairs]
    assert texts == [("abcab", "ABCAB"), ("ccaba", "CCABA")]

    tokenizer = dataset.tokenizers.source
    [tag_id] = set(range(4, len(tokenizer))) - set(tokenizer.numbered("abc"))
    rows = [dataset.sources.take([index]).steps for index in range(len(dataset.pairs))]
    assert [tag_id in row for row in rows] == [False] * len(PAIRS) + [True] * 2


def test_synthetic_pairs_are_last_corpus_of_weights(trained_run, translated_lines, capsys):
    settings = SETTINGS | {"data.corpus_weights": "3,1"}
    dataset = create_dataset(trained_run, settings=settings, dev=[("dev", "XY")])
    dataset.log_summary()
    rows = [line.split()[:3] for line in capsys.readouterr().err.splitlines()]
    assert ["train", "120", "75.0%"] in rows
    assert ["synthetic", "4", "25.0%"] in rows


def test_interrupted_translation_continues_with_next_chunk(
    trained_run, translated_lines, monkeypatch
):
    monkeypatch.setattr(disk_sequence, "CHUNK_SIZE", 2)
    monolingual = [*MONOLINGUAL, "HALT"]
    with pytest.raises(KeyboardInterrupt):
        create_dataset(trained_run, monolingual)
    dataset = create_dataset(trained_run, monolingual)
    assert translated_lines == monolingual
    assert [example.target for example in dataset.pairs][-5:] == monolingual


def test_reverse_run_that_saw_held_out_pairs_is_reported(trained_run, translated_lines, capsys):
    create_dataset(trained_run, dev=[(target, source) for source, target in PAIRS])
    assert "the reverse run was trained on 96 pairs of dev or test" in capsys.readouterr().err


def test_forward_run_is_rejected_as_reverse_run(trained_run, translated_lines):
    # The run reverses strings, so it has seen most of its pairs in both directions.
    is_seen = trained_run.evaluator.overlap.find_seen_pairs
    hashes = read_training_hashes(trained_run.directory)
    pairs = [
        (source, target)
        for source, target in PAIRS
        if is_seen([Example(source, target), Example(target, source)], hashes).tolist()
        == [True, False]
    ]
    with pytest.raises(UserError, match="translates sources to targets"):
        create_dataset(trained_run, train=pairs, dev=[("dev", "XY")])


def test_sweep_directory_with_only_reverse_run_is_valid_workdir():
    Path("sweep/seed=1/back_translation/reverse").mkdir(parents=True)
    Path("sweep/seed=1/back_translation/reverse/settings.json").touch()
    RunDirectory("sweep").validate_workdir()
    Path("sweep/seed=1/notes.txt").touch()
    with pytest.raises(UserError, match="holds other files"):
        RunDirectory("sweep").validate_workdir()


def test_reverse_overrides_swap_sides_and_reset_forward_settings():
    settings = {"data.source_prefix": "x", "data.target_vocabulary": 50, "model.hidden": 8}
    spec = TrainArguments(train=PAIRS, tokens="source:word", settings=settings).create_spec()
    overrides = reverse_overrides(spec, has_default_data=False)
    data = TrainArguments(train=PAIRS, settings=overrides).create_spec().settings.data
    assert (data.source_tokens, data.target_tokens) == ("char", "word")
    assert (data.source_vocabulary, data.target_vocabulary) == (50, None)
    assert (data.source_prefix, overrides["model.hidden"]) == ("", 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"monolingual": None, "reverse": "run"}, "--reverse requires --monolingual"),
        ({"monolingual": "missing.txt"}, "missing.txt"),
        ({"monolingual": ["", " "]}, "no line that is neither blank"),
        ({"settings": {"data.features": True}}, "without features"),
        ({"settings": {"data.corpus_weights": "1,2,3"}}, "2 corpora: train, synthetic"),
        ({"teacher": "run"}, "cannot be combined with --teacher"),
    ],
)
def test_invalid_back_translation_is_rejected_before_training(arguments, message):
    with pytest.raises(UserError, match=message):
        seq2seq_jax.train(train=PAIRS, workdir="run", **{"monolingual": MONOLINGUAL} | arguments)
    assert not Path("run").exists()


@pytest.mark.slow
def test_one_command_trains_both_directions_and_resumes_with_saved_pairs():
    arguments = {"train": UPPER_PAIRS, "workdir": "run", "monolingual": MONOLINGUAL}

    def train(monolingual=MONOLINGUAL, **settings):
        return seq2seq_jax.train(
            **arguments | {"monolingual": monolingual}, settings=SETTINGS | settings
        )

    run = train()
    reverse_run = seq2seq_jax.load("run/back_translation/reverse")
    assert reverse_run.predict(["AB"])[0].islower()
    assert run.predict(["ab"])[0].isupper()
    [pairs_file] = Path("run/back_translation/pairs").glob("*.jsonl")
    expected_pairs = zip(reverse_run.predict(MONOLINGUAL), MONOLINGUAL, strict=True)
    assert seq2seq_jax.read_pairs(pairs_file) == list(expected_pairs)
    assert run.results["count"] == 12

    saved_files = snapshot_directory("run/back_translation")
    assert train(**{"train.steps": 64}).results["steps"] == 64
    with pytest.raises(UserError, match="holds a run with other back-translated data"):
        train(MONOLINGUAL[1:])
    # Repeating an interrupted `--overwrite` keeps a reverse run that has the same settings.
    create_job(TrainArguments(**arguments, settings=SETTINGS, overwrite=True))
    assert snapshot_directory("run/back_translation") == saved_files

    shutil.rmtree("run/back_translation")
    with pytest.raises(UserError, match="holds a run with no reverse run"):
        train()
