"""`import_run`: what it refuses, what it writes, and the other subcommands on its runs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import seq2seq_jax
from seq2seq_jax import UserError, import_run, load, marks
from seq2seq_jax.main import run_command
from seq2seq_jax.pretrained import importer
from seq2seq_jax.pretrained.checkpoint import Checkpoint
from tests.kill_points import record_kill_states, restore_state
from tests.pretrained.support import copy_checkpoint, update_json
from tests.support import assert_close, requires_onnx, run_python, write_table

PAIRS = [("the cat sat", "a dog"), ("no mat", "the log")]
CONFIG_PATH = Path("edited/config.json")
WEIGHTS_PATH = Path("edited/model.safetensors")
TOKENIZER_PATH = Path("edited/tokenizer.json")
LONG_SOURCE = " ".join(["cat"] * 60)


def update_weights(changed_tensors):
    """Sets weights of the edited checkpoint, and removes those that are None."""
    tensors = load_file(WEIGHTS_PATH) | changed_tensors
    save_file({name: array for name, array in tensors.items() if array is not None}, WEIGHTS_PATH)


@pytest.mark.slow
def test_import_subcommand_saves_run_that_evaluates_and_reports(checkpoints, capsys):
    assert run_command(["import", str(checkpoints / "bart"), "--set=decode.max_length=6"]) == 0
    assert capsys.readouterr().out == "runs/bart\n"
    run = load("runs/bart")
    assert run.metadata.pretrained == "bart"
    assert run.settings.decode.no_repeat == 2
    assert run.settings.decode.min_length == 3

    sources, targets = zip(*PAIRS, strict=True)
    token_count = sum(len(run.target.tokenize(target)) + 1 for target in targets)
    expected_loss = -sum(run.score(sources, targets)) / token_count
    assert run.evaluate(PAIRS)["loss"] == pytest.approx(expected_loss)
    table = write_table("a.tsv", PAIRS)
    assert run_command(["report", "--workdir=runs/bart", f"--test={table}"]) == 0
    assert "the cat sat" in Path("runs/bart/report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("import bart", "already holds a run"),
        ("compare runs/bart runs/bart", "was imported; pass --test"),
        ("--train=a.tsv --dev=a.tsv --workdir=runs/bart", "imported weights, which --init_from"),
    ],
)
def test_invalid_command_on_imported_run_is_rejected(
    checkpoints, imported, capsys, command, message
):
    shutil.copytree(checkpoints / "bart", "bart")
    shutil.copytree(imported("bart").directory.path, "runs/bart")
    write_table("a.tsv", PAIRS)
    assert run_command(command.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "export_format"), [pytest.param("t5", "onnx", marks=requires_onnx), ("marian", "jax")]
)
def test_export_of_imported_run_gives_same_outputs(checkpoints, name, export_format):
    settings = {"data.source_prefix": "so", "decode.max_length": 7}
    run = import_run(checkpoints / name, settings=settings)
    sources = [">>fra<< the cat", "a dog <mask> €", ""]
    script = seq2seq_jax.export_run(run, format=export_format) / "predict.py"
    process = run_python(script, stdin="\n".join(sources) + "\n")
    assert process.stdout.split("\n")[:-1] == run.predict(sources), process.stderr


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda: update_json(CONFIG_PATH, model_type="gpt2"), "architecture 'gpt2'"),
        (lambda: update_json(CONFIG_PATH, d_ff=13), r"wi\.weight does not match its config"),
        (lambda: update_json(CONFIG_PATH, num_layers=2), "no parameter for .* encoder.block.2"),
        (lambda: update_json(CONFIG_PATH, num_layers=4), "has no weight encoder.block.3"),
        (lambda: update_json(CONFIG_PATH, dense_act_fn="mish"), "activation .* 'mish'"),
        (lambda: update_weights({"extra": np.ones(1)}), "no parameter for .* weight extra$"),
        (lambda: update_weights({"shared.weight": None}), "has no weight .*embed_tokens"),
        (
            lambda: update_weights({"encoder.final_layer_norm.weight": np.full(8, np.nan)}),
            "final_layer_norm.weight has values that are not finite",
        ),
        (lambda: WEIGHTS_PATH.rename("edited/pytorch_model.bin"), "no model.safetensors"),
        (lambda: WEIGHTS_PATH.write_bytes(b"truncated"), "cannot read model.safetensors"),
        (lambda: CONFIG_PATH.write_text("[1"), "cannot read config.json"),
        (CONFIG_PATH.unlink, "has no config.json"),
        (lambda: TOKENIZER_PATH.write_text("{}"), "cannot read the tokenizer"),
        (TOKENIZER_PATH.unlink, "has no tokenizer.json"),
        (lambda: shutil.rmtree("edited"), "./edited is not a directory"),
    ],
)
def test_invalid_checkpoint_is_rejected_and_nothing_is_written(checkpoints, corrupt, message):
    copy_checkpoint(checkpoints, "t5")
    corrupt()
    with pytest.raises(UserError, match=message):
        import_run("./edited", "run")
    assert not Path("run").exists()


def test_generation_config_becomes_run_settings(checkpoints):
    directory = copy_checkpoint(checkpoints, "t5")
    update_json(
        directory / "generation_config.json",
        num_beams=3,
        length_penalty=2,
        max_length=9,
        repetition_penalty=1.2,
        bad_words_ids=[[5]],
    )
    run = import_run(directory)
    assert run.settings.decode.beam == 3
    assert run.settings.decode.length_penalty == 2
    assert run.settings.decode.max_length == 8
    assert 6 in run.target.banned_ids
    assert run.target.generation.repetition_penalty == 1.2


def test_source_longer_than_positions_is_rejected(imported):
    with pytest.raises(UserError, match=r"the limit is 39; .* data.cut_source=39"):
        imported("bart").predict([LONG_SOURCE])


def test_cut_source_truncates_and_warns(checkpoints, capsys):
    run = import_run(checkpoints / "bart", settings={"data.cut_source": 39})
    assert run.to_arrays([LONG_SOURCE]).source.mask.sum() == 40
    assert "only the first 39 tokens of 1 source" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["t5", "bart", "byt5"])
def test_literal_eos_in_text_is_not_special(imported, name):
    run = imported(name)
    assert run.target.detokenize(run.target.tokenize("é {€ </s>")) == "é {€ </s>"
    ids, mask = run.to_arrays(["a </s> cat"]).source
    assert ids[mask].tolist().index(marks.END) == mask.sum() - 1


def test_language_setting_selects_whisper_language_token(checkpoints, imported):
    _, language_choices, *_ = imported("whisper").model.prompt
    assert len(language_choices) == 2
    german_run = import_run(checkpoints / "whisper", settings={"data.language": "de"})
    assert list(german_run.model.prompt[1]) == [german_run.target.ids["<|de|>"]]


def test_unknown_language_is_rejected(checkpoints):
    with pytest.raises(UserError, match=r"unknown data.language 'xx'"):
        import_run(checkpoints / "whisper", settings={"data.language": "xx"})


@pytest.mark.parametrize("field", ["language", "forced_decoder_ids"])
def test_whisper_keeps_language_of_its_generation_config(checkpoints, field):
    config_path = copy_checkpoint(checkpoints, "whisper") / "generation_config.json"
    german_id = json.loads(config_path.read_text())["lang_to_id"]["<|de|>"]
    values = {"language": "<|de|>", "forced_decoder_ids": [[1, german_id]]}
    update_json(config_path, **{field: values[field]})
    assert import_run("edited").settings.data.language == "de"


def test_tied_embedding_may_have_any_of_its_names(checkpoints, imported):
    copy_checkpoint(checkpoints, "bart")
    embedding = load_file(WEIGHTS_PATH)["model.shared.weight"]
    update_weights({"model.shared.weight": None, "model.decoder.embed_tokens.weight": embedding})
    assert_close(import_run("edited").weights, imported("bart").weights)


def test_import_replaces_run_without_checkpoints(checkpoints, imported):
    import_run(checkpoints / "bart", "run")
    shutil.rmtree("run/checkpoints")
    Path("run/results.json").write_text('{"best_step": 40}')
    Path("run/notes.txt").write_text("the user's")
    import_run(checkpoints / "t5", "run")
    assert_close(load("run").weights, imported("t5").weights)
    assert not Path("run/results.json").exists()
    assert Path("run/notes.txt").exists()


def test_refused_import_changes_no_file(checkpoints):
    def read_files():
        return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}

    import_run(checkpoints / "bart", "run")
    shutil.rmtree("run/checkpoints")
    original_files = read_files()
    copy_checkpoint(checkpoints, "t5")
    WEIGHTS_PATH.write_bytes(b"truncated")
    with pytest.raises(UserError, match="cannot read"):
        import_run("edited", "run")
    assert read_files() == original_files


@pytest.mark.slow
def test_import_killed_at_any_write_is_complete_or_can_be_rerun(imported, monkeypatch):
    run = imported("t5")
    # Loading the checkpoint is the slow step, and it writes nothing.
    monkeypatch.setattr(importer, "load_pretrained_run", lambda *arguments: run)
    Path("parent").mkdir()
    with record_kill_states("parent") as states:
        import_run("t5", "parent/run")
    # Most states differ only in how much of a temporary directory has been written or deleted.
    distinct_states = {
        frozenset(name for name in state if name.count("/") <= 2): state for state in states
    }
    rerun_count = 0
    for state in distinct_states.values():
        workdir = Path(restore_state(state), "run")
        try:
            loaded_run = load(workdir)
        except UserError:
            rerun_count += 1
            import_run("t5", workdir)
            loaded_run = load(workdir)
        assert_close(loaded_run.weights, run.weights)
    assert 0 < rerun_count < len(distinct_states)


@pytest.mark.slow
def test_real_t5_translates_and_records_its_revision():
    try:
        Checkpoint("google-t5/t5-small")
    except UserError as error:
        pytest.skip(f"needs to download google-t5/t5-small: {error}")
    run = import_run("google-t5/t5-small")
    _, _, commit = run.metadata.pretrained.partition("@")
    assert len(commit) == 40
    source = "translate English to German: The house is wonderful."
    assert run.predict([source]) == ["Das Haus ist wunderbar."]
