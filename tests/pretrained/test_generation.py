"""Generation fields that are refused, sampling, and the ban on the unknown token."""

import re
from pathlib import Path

import pytest

from seq2seq_jax import UserError, import_run
from seq2seq_jax.pretrained.checkpoint import Checkpoint
from seq2seq_jax.pretrained.generation import GenerationSpec
from tests.pretrained.support import copy_checkpoint, update_json

SOURCES = ["the cat sat on the mat", "a cat", "no dog, no mat", "so", "the log on a dog", "a a a"]


def write_checkpoint(checkpoints, name, **generation_fields):
    """Writes a copy of a tiny checkpoint with other generation fields, and returns its path."""
    directory = copy_checkpoint(checkpoints, name)
    update_json(directory / "generation_config.json", _from_model_config=False, **generation_fields)
    return str(directory)


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("t5", {"encoder_no_repeat_ngram_size": 3}, "encoder_no_repeat_ngram_size=3"),
        ("t5", {"stop_strings": ["."], "guidance_scale": 2}, "guidance_scale=2, stop_strings"),
        ("t5", {"do_sample": True, "typical_p": 0.5}, "typical_p=0.5.* decode.beam"),
        ("t5", {"do_sample": True, "num_beams": 2}, "do_sample=True, num_beams=2"),
        ("t5", {"num_beams": 4, "num_beam_groups": 2}, "num_beam_groups=2"),
        ("t5", {"penalty_alpha": 0.6}, "penalty_alpha=0.6"),
        ("t5", {"num_beams": 2, "length_penalty": -1}, "length_penalty=-1"),
        ("t5", {"eos_token_id": None}, "eos_token_id"),
        ("t5", {"eos_token_id": [1, 99]}, "eos_token_id, whose token 99"),
        ("t5", {"num_beams": "4"}, "num_beams"),
        ("t5", {"max_length": 1}, "max_length"),
        ("whisper", {"language": ["en", "de"]}, "a language for each input"),
        ("whisper", {"language": "klingon"}, "unknown data.language 'klingon'"),
        ("whisper", {"task": "summarize"}, "task='summarize'"),
        ("whisper", {"forced_decoder_ids": [[1, None], [3, 280]]}, "not consecutive"),
        ("whisper", {"condition_on_prev_tokens": True}, "condition_on_prev_tokens=True"),
        ("whisper", {"temperature": [0.0, 0.2]}, "temperature"),
    ],
)
def test_unsupported_field_is_rejected_by_name(checkpoints, name, fields, message):
    with pytest.raises(UserError, match=message):
        import_run(write_checkpoint(checkpoints, name, **fields), "run")
    assert not Path("run").exists()


def test_beam_setting_replaces_unsupported_sampling(checkpoints):
    directory = write_checkpoint(checkpoints, "t5", do_sample=True, typical_p=0.5)
    assert not GenerationSpec(Checkpoint(directory), {"decode.beam": 2}).config.do_sample


@pytest.mark.slow
def test_do_sample_samples_unless_a_search_is_requested(checkpoints):
    def list_tokens(n_best_lists):
        return [tuple(output.tokens) for outputs in n_best_lists for output in outputs]

    directory = write_checkpoint(checkpoints, "flan", do_sample=True, top_k=2, temperature=5.0)
    run = import_run(directory, settings={"decode.max_length": 1})
    samples = list_tokens(run.search(["a cat"] * 40, unknown="allow"))
    assert len(samples) == 40
    assert set(samples) == set(list_tokens(run.search(["a cat"], n_best=2, unknown="allow")))
    # A pipe delivers its lines in chunks, which must not change their samples.
    assert list_tokens(run.search(["a cat"] * 25, first=16, unknown="allow")) == samples[15:]
    assert list_tokens(run.draw(["a cat"], n=40, unknown="allow")) == samples


@pytest.mark.slow
@pytest.mark.parametrize("beam", [1, 3])
def test_outputs_changed_by_unknown_ban_are_reported(checkpoints, beam, capsys):
    directory = write_checkpoint(checkpoints, "t5", no_repeat_ngram_size=1, max_length=2 + 2 * beam)
    run = import_run(directory, settings={"decode.beam": beam})
    allowed_outputs = [outputs[0] for outputs in run.search(SOURCES, unknown="allow")]
    assert "unknown token" not in capsys.readouterr().err
    banned_outputs = [outputs[0] for outputs in run.search(SOURCES)]
    is_changed = [
        allowed.tokens != banned.tokens
        for allowed, banned in zip(allowed_outputs, banned_outputs, strict=True)
    ]
    assert 0 < sum(is_changed) < len(SOURCES)
    assert [output.unknown_banned for output in banned_outputs] == is_changed
    assert f"unknown token changed {sum(is_changed)} output" in capsys.readouterr().err
    assert any("<unk>" in output.text for output in allowed_outputs)
    assert not any("<unk>" in output.text for output in banned_outputs)


@pytest.fixture
def penalized_run(checkpoints):
    directory = write_checkpoint(
        checkpoints,
        "byt5",
        repetition_penalty=2.0,
        num_beams=2,
        max_length=4,
        bad_words_ids=[[3]],
        forced_eos_token_id=1,
    )
    return import_run(directory)


@pytest.mark.slow
def test_penalized_search_keeps_prefix_log_prob_and_attention(penalized_run):
    [[output]] = penalized_run.search(["a cat"], prefix="aaa", max_length=1, attention=True)
    assert output.text == "aaa"
    assert not output.ended
    assert output.log_prob == pytest.approx(penalized_run.score(["a cat"], ["aaa"])[0], abs=1e-4)
    assert output.attention.shape == (3, len("a cat") + 1)


@pytest.mark.slow
def test_exact_search_rejects_repetition_penalty(penalized_run):
    with pytest.raises(UserError, match=r"exact search cannot follow .* repetition_penalty"):
        penalized_run.predict(["a cat"], search="exact")


@pytest.mark.slow
def test_imported_model_follows_glossary(imported):
    glossary = {"dog": "the cat", "bird": "a"}
    [output] = imported("t5").predict(["a dog, a bird"], glossary=glossary, max_length=4)
    assert re.search(r"\b[Tt]he cat\b", output)
    assert re.search(r"\b[Aa]\b", output)
