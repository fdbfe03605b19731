"""`Run`: loading, predicting, sampling, scoring and evaluating."""

import collections
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import seq2seq_jax
from seq2seq_jax import UserError
from tests.support import PAIRS, ROOT, WORDS, assert_close, run_python


def count_compiled_searches(run):
    return run.text_decoder.batch_decoder._compiled_decode._cache_size()


def test_moved_run_loads_by_relative_path(trained_run):
    shutil.copytree(trained_run.directory.path, "moved here")
    loaded_run = seq2seq_jax.load("moved here")
    sources, targets = zip(*PAIRS, strict=True)
    assert loaded_run.score(PAIRS) == trained_run.score(sources, targets)
    assert loaded_run.settings == trained_run.settings
    assert loaded_run.results == trained_run.results


@pytest.mark.parametrize("beam", [1, 3])
def test_output_is_independent_of_batch_and_position(trained_run, beam):
    sources = ["abc" * 14, "ab", "", *WORDS[::7]]
    batched_outputs = [output for [output] in trained_run.search(sources, beam=beam)]
    for source, batched_output in zip(sources[:5], batched_outputs[:5], strict=True):
        [[output]] = trained_run.search([source], beam=beam)
        assert output.text == batched_output.text
        assert_close(output.log_prob, batched_output.log_prob)
    assert batched_outputs[sources.index("")].text == ""


def test_n_best_outputs_are_distinct_sorted_and_agree_with_score(trained_run):
    [outputs] = trained_run.search(
        ["abca"], n_best=5, length_penalty=1.0, penalty_form="average", attention=True
    )
    texts = [output.text for output in outputs]
    scores = [output.score for output in outputs]
    assert len(set(texts)) == 5
    assert scores == sorted(scores, reverse=True)
    for output, log_prob in zip(outputs, trained_run.score(["abca"] * 5, texts), strict=True):
        length = len(output.text) + 1
        assert_close(output.log_prob, log_prob)
        assert_close(output.score, log_prob / length)
        assert output.attention.shape == (length, 5)


def test_evaluate_counts_each_row_and_reports_unsmoothed_loss(trained_run):
    ab_output, c_output = trained_run.predict(["ab", "c"])
    pairs = [("ab", "bbbbbbb"), ("c", c_output + "?"), ("ab", ab_output)]
    results = trained_run.evaluate(pairs)
    assert results["count"] == 3
    assert results["exact_match"] == pytest.approx(100 / 3)
    token_count = sum(len(target) + 1 for _, target in pairs)
    expected_loss = -sum(trained_run.score(pairs)) / token_count
    assert_close(results["loss"], expected_loss)
    assert_close(results["perplexity"], np.exp(expected_loss))


def test_model_without_eos_is_truncated_reported_and_generates_no_special_token(
    trained_run, capsys
):
    run = seq2seq_jax.load(trained_run.directory.path)
    # PAD, UNKNOWN and START are more probable than "a", and EOS is impossible.
    run.weights["head"]["output"]["bias"] = np.float32([90, 90, 90, -90, 50, 0, 0])
    [short_output], [long_output] = run.search(["a", "abc" * 9])
    assert short_output.text == "a" * 13
    assert long_output.text == "a" * 52
    assert not short_output.ended
    assert "2 outputs reached the length limit" in capsys.readouterr().err
    results = run.evaluate([("a", "?" * 13)])
    assert results["unended"] == 1
    assert results["symbol_error_rate"] == 100


def test_samples_follow_scores_and_depend_on_seed_but_not_on_count(trained_run):
    samples = trained_run.sample(["abc"], n=2_000, unknown="allow")
    texts, counts = zip(*collections.Counter(samples).most_common(3), strict=True)
    expected_frequencies = np.exp(trained_run.score(["abc"] * 3, texts))
    assert np.array(counts) / 2_000 == pytest.approx(expected_frequencies, abs=0.04)
    assert trained_run.sample(["abc"], n=20, unknown="allow") == samples[:20]
    assert trained_run.sample(["abc"], n=20, unknown="allow", seed=1) != samples[:20]


def test_prefix_is_kept_verbatim_and_included_in_log_prob(trained_run):
    [output], [empty_source_output] = trained_run.search(["abc", ""], prefix="aa")
    assert output.text.startswith("aa")
    assert empty_source_output.text == "aa"
    assert_close(output.log_prob, trained_run.score(["abc"], [output.text])[0])
    assert trained_run.predict(["abc"], prefix="X ")[0].startswith("X ")


def test_min_length_and_max_length_bound_output(trained_run):
    assert len(trained_run.predict(["a"], min_length=20)[0]) >= 20
    assert len(trained_run.predict(["abca"], max_length=2)[0]) == 2


def test_predict_reports_unknown_tokens(trained_run, capsys):
    trained_run.predict(["ab", "axb"])
    assert "outside the vocabulary, in 1 of 2 sources: 'x'" in capsys.readouterr().err


def test_encode_returns_context_vector_of_each_source(trained_run):
    vectors = trained_run.encode(["c" * 40, "ab"])
    ids = trained_run.to_arrays(["ab"]).source.values
    variables = {"params": trained_run.weights}
    memory = trained_run.model.apply(variables, ids, ids > 0, method="encode")
    assert vectors.shape == (2, 16)
    assert_close(vectors[1], memory.context[0])


def test_temperature_top_p_and_length_penalty_do_not_recompile(trained_run):
    run = seq2seq_jax.load(trained_run.directory.path)
    greedy_outputs = run.predict(["abc"]) * 8
    assert run.sample(["abc"], 8, temperature=0, top_p=0.9) == greedy_outputs
    assert run.sample(["abc"], 8, temperature=9, top_p=0.01) == greedy_outputs
    assert run.sample(["abc"], 8, temperature=9, top_p=0.99) != greedy_outputs
    [[output]] = run.search(["abc"], length_penalty=0)
    [[penalized_output]] = run.search(["abc"], length_penalty=1)
    assert penalized_output.score == pytest.approx(output.score * 6 / (6 + len(output.tokens)))
    assert count_compiled_searches(run) == 2


def test_many_source_lengths_compile_few_programs(trained_run):
    run = seq2seq_jax.load(trained_run.directory.path)
    assert len(run.predict(["a" * length for length in [*range(200), 3_000]])) == 201
    assert count_compiled_searches(run) == 5


@pytest.mark.parametrize(
    ("call", "expected_message"),
    [
        (lambda run: run.predict("abc"), "not one string"),
        (lambda run: run.predict(["a", "a" * 10_001]), "source 2 has 10,001 tokens"),
        (lambda run: run.predict(["a"], beam=1_001), "decode.beam"),
        (lambda run: run.search(["a"], beam=2, n_best=3), "n_best must be"),
        (lambda run: run.score(["a"], []), "1 source but 0 targets"),
        (lambda run: run.evaluate(["ab"]), "two strings"),
        (lambda run: run.sample(["a"], n=0), "n must be at least 1"),
        (lambda run: run.sample(["a"], temperature=-1), "temperature"),
        (lambda run: run.sample(["a"], top_p=0), "top_p"),
        (lambda run: run.sample(["a"], beam=2, temperature=1), "takes no temperature"),
        (lambda run: run.sample(["a"], lines=2), "running text"),
        (lambda run: run.predict(["a"], min_length=5, max_length=4), "max_length"),
    ],
)
def test_invalid_call_raises_user_error(trained_run, call, expected_message):
    with pytest.raises(UserError, match=expected_message):
        call(trained_run)


@pytest.mark.parametrize("source", ["abca", "bb"])
def test_exact_search_returns_most_probable_outputs(trained_run, capsys, source):
    all_outputs = ["", *WORDS]
    log_probs = trained_run.score([source] * len(all_outputs), all_outputs)
    expected_texts = [all_outputs[index] for index in np.argsort(log_probs)[::-1][:3]]
    [outputs] = trained_run.search([source], search="exact", n_best=3)
    assert [output.text for output in outputs] == expected_texts
    assert outputs[0].proven
    assert "budget" not in capsys.readouterr().err


def test_exact_search_reports_exhausted_budget(trained_run, capsys):
    [[output]] = trained_run.search(["abca"], search="exact", budget=1, min_length=9)
    assert output.proven is False
    assert "spent its budget" in capsys.readouterr().err


def test_evaluate_separates_search_errors_from_model_errors(trained_run):
    sources = WORDS[:60]
    greedy_texts = trained_run.predict(sources)
    exact_texts = trained_run.predict(sources, search="exact")
    missed_indices = [index for index in range(60) if greedy_texts[index] != exact_texts[index]]
    assert len(missed_indices) >= 2
    search_error_index, lucky_index, *_ = missed_indices
    targets = ["x"] * 60
    targets[search_error_index] = exact_texts[search_error_index] or "x"
    targets[lucky_index] = greedy_texts[lucky_index]
    pairs = list(zip(sources, targets, strict=True))

    assert trained_run.evaluate(pairs, errors=True)["errors"] == {
        "search": 1,
        "model": 58,
        "undecided": 0,
        "missed": len(missed_indices),
        "lucky": 1,
    }
    errors = trained_run.evaluate(pairs[-1:], errors=True, budget=1, min_length=9)["errors"]
    assert errors["undecided"] == 1
    assert errors["model"] == 0


def test_mbr_depends_on_seed_but_not_on_other_inputs(trained_run):
    [outputs] = trained_run.search(["abca"], search="mbr", n_best=3)
    _, batched_outputs = trained_run.search(["b", "abca"], search="mbr", n_best=3)
    for output, batched_output in zip(outputs, batched_outputs, strict=True):
        assert batched_output.text == output.text
        assert batched_output.score == output.score
        assert batched_output.proven == output.proven
        assert batched_output.words == output.words
    assert outputs[0].score > outputs[2].score
    assert trained_run.search(["abca"], search="mbr", seed=1)[0][0].score != outputs[0].score


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"search": "exact", "beam": 3}, "beam is for search=beam"),
        ({"budget": 9}, "budget is for search=exact"),
        ({"search": "exact", "top_k": 2}, "takes no top_k"),
        ({"search": "mbr", "samples": 2, "n_best": 3}, "from 1 to samples=2"),
        ({"search": "exact", "max_length": 1_025}, "exact search is limited to 1,024"),
        ({"search": "best"}, "unknown decode.search"),
    ],
)
def test_option_of_another_search_is_rejected(trained_run, options, expected_message):
    with pytest.raises(UserError, match=expected_message):
        trained_run.predict(["a"], **options)


def test_table_in_memory_matches_its_columns(trained_run):
    sources, targets = zip(*PAIRS[:3], strict=True)
    rows = [{"b": target, "a": source} for source, target in PAIRS[:3]]
    columns = {"source": "a", "target": "b"}
    assert trained_run.predict(rows, columns=columns) == trained_run.predict(sources)
    assert trained_run.sample(rows, columns=columns) == trained_run.sample(sources)
    assert trained_run.score(iter(rows), columns=columns) == trained_run.score(sources, targets)
    assert (trained_run.encode(rows, columns=columns) == trained_run.encode(sources)).all()
    assert trained_run.evaluate(rows, columns=columns) == trained_run.evaluate(PAIRS[:3])


def test_named_tuples_and_records_are_read_by_field_name(trained_run):
    row_type = collections.namedtuple("Row", ["target", "source"])
    rows = [row_type(target, source) for source, target in PAIRS[4:7]]
    records = np.rec.fromrecords(rows, names="target,source")
    expected_results = trained_run.evaluate(PAIRS[4:7])
    assert trained_run.evaluate(rows) == expected_results
    assert trained_run.evaluate(records) == expected_results


def test_columns_option_is_rejected_for_plain_pairs(trained_run):
    with pytest.raises(UserError, match="columns is for files"):
        trained_run.evaluate(PAIRS[4:7], columns="source:2,target:1")
    with pytest.raises(UserError, match="columns is for files"):
        seq2seq_jax.train(train=PAIRS, workdir="run", columns="source:2,target:1")


@pytest.mark.slow
def test_train_and_load_type_check_without_cast():
    Path("program.py").write_text("""
import seq2seq_jax as s2s
texts: list[str] = s2s.load("a").predict(["1"]) + s2s.train("reverse").predict(["1"])
table: str = s2s.load("a", kind=s2s.Forecaster).predict("a.csv").csv()
wrong: int = s2s.load("a").predict(["1"])
""")
    flags = ("--follow-imports=silent", "--no-site-packages", "--ignore-missing-imports")
    report = run_python("-m", "mypy", *flags, "program.py", MYPYPATH=str(ROOT)).stdout
    assert re.findall(r"program.py:(\d+): error", report) == ["5"], report


def test_load_rejects_run_of_another_kind(trained_run):
    with pytest.raises(UserError, match="is a Run, not a Forecaster"):
        seq2seq_jax.load(trained_run.directory.path, kind=seq2seq_jax.Forecaster)
