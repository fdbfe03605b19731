"""Fine-tuning of imported checkpoints: defaults, LoRA, minimum risk, Whisper and sharding."""

import json

import numpy as np
import pytest
import soundfile
from flax.traverse_util import flatten_dict

import seq2seq_jax
from seq2seq_jax import DataSettings, Experiment, Settings, TrainSettings, UserError
from seq2seq_jax.training.spec import TrainSpec
from tests.support import assert_close, read_logged_metrics, run_python

pytestmark = pytest.mark.slow

# The tiny T5's tokenizer normalizes A to a, and lacks the braces.
PAIRS = [("the cat", "A {dog}"), ("no mat", "the log"), ("a dog sat", "so")]
IN_VOCABULARY_PAIRS = [("the cat", "a dog"), ("no mat", "the log")]
SHORT_SETTINGS = {"train.steps": 4, "train.learning_rate": 0.01, "train.metrics": "perplexity"}


def finetune_run(init_run, pairs, settings, workdir="run"):
    return seq2seq_jax.train(
        train=pairs,
        dev=pairs,
        init_from=init_run.directory.path,
        workdir=workdir,
        settings=settings,
    )


def list_changed_params(run, init_run):
    """Returns the paths of the parameters that are new in `run`, or differ from `init_run`'s."""
    initial_params = flatten_dict(init_run.weights, sep="/")
    return {
        path
        for path, array in flatten_dict(run.weights, sep="/").items()
        if not np.array_equal(array, initial_params.get(path))
    }


@pytest.fixture(scope="module")
def finetuned_t5(checkpoints, tmp_path_factory):
    """The run of an experiment that names a pretrained checkpoint."""
    settings = Settings(
        data=DataSettings(source_prefix="to:"),
        train=TrainSettings(steps=150, eval_every=150, learning_rate=0.03),
    )
    return seq2seq_jax.train(
        Experiment(settings, pretrained=str(checkpoints / "t5")),
        train=PAIRS,
        dev=PAIRS,
        workdir=tmp_path_factory.mktemp("finetuned_t5"),
        settings={"model.dropout": 0},
    )


@pytest.fixture(scope="module")
def whisper_pairs(checkpoints):
    texts = ["no", "cat", "so"]
    return [(str(checkpoints / f"{index}.wav"), text) for index, text in enumerate(texts)]


@pytest.fixture(scope="module")
def finetuned_whisper(imported, whisper_pairs, tmp_path_factory):
    settings = SHORT_SETTINGS | {"data.min_seconds": 0}
    workdir = tmp_path_factory.mktemp("finetuned_whisper")
    return finetune_run(imported("whisper"), whisper_pairs, settings, workdir)


def test_finetuning_learns_characters_missing_from_vocabulary(finetuned_t5):
    loaded_run = seq2seq_jax.load(finetuned_t5.directory.path)
    assert loaded_run.predict(["the cat"], look_up=False) == ["A {dog}"]
    assert finetuned_t5.target.tokenize("}{")[-2:] == ["}", "{"]


def test_experiment_settings_combine_with_checkpoint_defaults(finetuned_t5):
    assert finetuned_t5.source.detokenize(finetuned_t5.source.tokenize("a cat")) == "to: a cat"
    assert finetuned_t5.settings.train.weight_decay == 0.01
    assert finetuned_t5.settings.train.metrics[0] == "chrf"
    assert finetuned_t5.settings.data.max_length == 1_023


def test_finetuned_run_records_its_checkpoint(finetuned_t5):
    assert finetuned_t5.metadata.pretrained == "t5"
    assert not finetuned_t5.metadata.is_imported


def test_checkpoint_defaults_override_from_scratch_experiment(imported):
    init_from = imported("bart").directory.path
    settings = TrainSpec.from_arguments("summarize", train=PAIRS, init_from=init_from).settings
    assert settings.train.learning_rate == 5e-5
    assert settings.train.coverage == 0
    assert settings.decode.no_repeat == 0
    assert settings.decode.min_length == 0
    # The experiment keeps its metrics and its handling of references.
    assert settings.train.metrics[0] == "rouge_1"
    assert settings.data.alternatives


def test_lora_requires_init_from():
    with pytest.raises(UserError, match=r"model.adapters=2 requires --init_from"):
        TrainSpec.from_arguments("translate:transformer", settings={"model.adapters": 2})


def test_lora_starts_at_initial_loss_and_trains_only_adapters(imported):
    init_run = imported("marian")
    settings = SHORT_SETTINGS | {"model.adapters": 2, "forcing.ratio": 0.5}
    run = finetune_run(init_run, IN_VOCABULARY_PAIRS, settings)
    initial_loss = init_run.evaluate(IN_VOCABULARY_PAIRS)["loss"]
    assert read_logged_metrics("run")[0]["loss"] == pytest.approx(initial_loss, rel=1e-5)
    assert run.results["best_step"] == 4
    adapter_paths = {path for path in flatten_dict(run.weights, sep="/") if "adapter" in path}
    assert list_changed_params(run, init_run) == adapter_paths


def test_minimum_risk_training_keeps_frozen_encoder(imported):
    init_run = imported("bart")
    settings = {
        "risk.reward": "chrf",
        "risk.samples": 3,
        "train.steps": 4,
        "train.freeze": "encoder",
        "train.log_every": 4,
    }
    run = finetune_run(init_run, IN_VOCABULARY_PAIRS, settings)
    (train_metrics,) = (row for row in read_logged_metrics("run") if row["split"] == "train")
    assert train_metrics["gradient_norm"] > 0
    assert 0 < train_metrics["loss"] <= 1
    assert not any(path.startswith("encoder") for path in list_changed_params(run, init_run))


def test_whisper_finetunes_without_silence_padding(imported, finetuned_whisper, whisper_pairs):
    def list_frame_counts(run):
        sources = [source for source, _ in whisper_pairs]
        return run.to_arrays(sources).source.mask.sum(axis=1).tolist()

    assert list_frame_counts(imported("whisper")) == [100, 100, 100]
    assert list_frame_counts(finetuned_whisper) == [100, 23, 58]
    initial_loss = read_logged_metrics(finetuned_whisper.directory.path)[0]["loss"]
    assert finetuned_whisper.results["loss"] < initial_loss


def test_whisper_refuses_to_score_audio_longer_than_its_window(finetuned_whisper):
    soundfile.write("long.wav", np.random.RandomState(0).randn(32_000) / 9, 16_000)
    with pytest.raises(UserError, match=r"duration is 2.00 seconds, and the limit is 1,"):
        finetuned_whisper.score(["long.wav"], ["no"])


# Trains for 2 steps and resumes to 4, with too little device memory for replicated parameters.
# It prints the fraction of the training state that one device holds, for each of the two calls.
SHARDED_TRAINING_SCRIPT = """
import json, sys, jax, seq2seq_jax
from seq2seq_jax.runs import memory
from seq2seq_jax.training.trainer import TrainLoop
from tests.pretrained.test_finetuning import PAIRS, SHORT_SETTINGS

fractions = []
run_loop = TrainLoop.run

def run_and_measure(loop):
    run_loop(loop)
    arrays = jax.tree.leaves(loop.state)
    size_on_device = sum(array.addressable_data(0).size for array in arrays)
    fractions.append(size_on_device / sum(array.size for array in arrays))

TrainLoop.run = run_and_measure
memory.get_device_memory_limit = lambda: 50_000
for steps in (2, 4):
    settings = SHORT_SETTINGS | {"train.steps": steps, "train.horizon": 4}
    seq2seq_jax.train(
        train=PAIRS, dev=PAIRS, init_from=sys.argv[1], workdir="sharded", settings=settings
    )
print(json.dumps(fractions))
"""


def test_model_too_large_for_one_device_is_sharded_and_matches_unsharded(imported):
    init_run = imported("t5")
    process = run_python(
        "-c",
        SHARDED_TRAINING_SCRIPT,
        init_run.directory.path,
        JAX_NUM_CPU_DEVICES="4",
        JAX_PLATFORMS="cpu",
    )
    assert process.stderr.count("4 CPU devices, with sharded parameters") == 2, process.stderr
    first_fraction, second_fraction = json.loads(process.stdout)
    assert 0.25 <= first_fraction < 0.28
    assert 0.25 <= second_fraction < 0.28
    unsharded_run = finetune_run(init_run, PAIRS, SHORT_SETTINGS)
    assert unsharded_run.results["best_step"] == 4
    assert_close(seq2seq_jax.load("sharded").weights, unsharded_run.weights, 1e-3)
