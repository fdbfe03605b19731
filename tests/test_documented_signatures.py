"""Each call that the docs show in their prose names parameters that the code has."""

import ast
import inspect
import re

import pytest

import seq2seq_jax
import seq2seq_jax.testing
from tests.support import ROOT

# api.md is generated from the signatures themselves.
PAGES = [page for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if page.name != "api.md"]
# As a released reference showed them, so users may pass their positional names as keywords.
RELEASED_SIGNATURES = [
    "train(experiment, **flags)",
    "load(workdir, experiment=None)",
    "import_run(checkpoint, workdir)",
    "sweep(experiment, grid=...)",
    "cross_validate(experiment, folds=...)",
    'train_groups(experiment, train="{}.tsv")',
    "evaluate_outputs(outputs, test)",
    "compare(workdirs)",
    "write_report(workdir)",
    "export_run(run)",
    "plot_attention(run, source, file)",
    "plot_forecast(forecast, file)",
    "read_pairs(files)",
    "Seq2Seq(frontend, encoder, decoder, head)",
]
NAMESPACES = {
    "": [seq2seq_jax],
    "seq2seq_jax": [seq2seq_jax],
    "testing": [seq2seq_jax.testing],
    "run": [seq2seq_jax.Run, seq2seq_jax.Forecaster],
    "Splits": [seq2seq_jax.Splits],
}


def find_documented_calls():
    """Yields the page, the call, and each public callable that the call may refer to."""
    for page in PAGES:
        prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))
        for code, prefix, name in re.findall(r"`((?:([\w.]+)\.)?(\w+)\([^`]*\))`", prose):
            namespaces = NAMESPACES.get(prefix, [])
            functions = [getattr(item, name) for item in namespaces if hasattr(item, name)]
            if functions:
                yield page.name, ast.parse(code, mode="eval").body, functions


def matches_signature(call, function, checks_positional_names):
    parameters = dict(inspect.signature(function).parameters)
    parameters.pop("self", None)
    signature = inspect.Signature(list(parameters.values()))
    keywords = {keyword.arg: None for keyword in call.keywords if keyword.arg}
    try:
        arguments = signature.bind_partial(*call.args, **keywords).arguments
    except TypeError:
        return False
    placeholders = {name: node.id for name, node in arguments.items() if type(node) is ast.Name}
    return not checks_positional_names or all(
        name == placeholder for name, placeholder in placeholders.items()
    )


def test_documented_calls_match_the_signatures():
    calls = list(find_documented_calls())
    assert len(calls) > 20
    mismatches = [
        f"{page}: {ast.unparse(call)}"
        for page, call, functions in calls
        if not any(
            matches_signature(call, function, checks_positional_names=False)
            for function in functions
        )
    ]
    assert not mismatches


@pytest.mark.parametrize("code", RELEASED_SIGNATURES)
def test_released_signature_keeps_its_parameter_names(code):
    call = ast.parse(code, mode="eval").body
    function = getattr(seq2seq_jax, call.func.id)
    assert matches_signature(call, function, checks_positional_names=True)
