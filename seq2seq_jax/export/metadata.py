"""Builds an export's vocabulary.json: all that `predict.py` needs besides the serialized search."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from seq2seq_jax.data.groups import format_group_feature
from seq2seq_jax.data.readers.lexicons import VARIANT_NUMBER
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.data.tokenizer import Tokenizer
from seq2seq_jax.export.predict import METADATA_FILE
from seq2seq_jax.input_limits import MAX_EXACT_SEARCH_LENGTH, MAX_OUTPUT_TOKENS
from seq2seq_jax.log import log, pluralize
from seq2seq_jax.tasks.text.decode_request import DecodeRequest
from seq2seq_jax.tasks.text.dev_calibration import Lexicon
from seq2seq_jax.tasks.text.documents.translator import DocumentOptions
from seq2seq_jax.tasks.text.ensemble import EnsembleRun
from seq2seq_jax.tasks.text.run import Run


class ExportedSearch(NamedTuple):
    """One model's search, as an export fixes it.

    Attributes:
        run: The model: a run, or one member of a heterogeneous ensemble.
        request: The options of its search.
        has_n_best_axis: Whether its function takes a prefix and returns n-best lists.
    """

    run: Run
    request: DecodeRequest
    has_n_best_axis: bool


def build_metadata(
    search: ExportedSearch,
    member_searches: Iterable[ExportedSearch],
    *,
    export_format: str,
    lexicon: Lexicon | None,
    include_look_up: bool,
    each_word: bool,
    document_options: DocumentOptions,
) -> dict[str, Any]:
    """Returns the content of vocabulary.json, without the checksums of the other files.

    Args:
        search: The run to export, and the search that the user asked for.
        member_searches: The search of each member. It is read only for a heterogeneous ensemble.
        export_format: "jax" or "onnx".
        lexicon: The user's lexicon.
        include_look_up: Whether to include the training pairs that the run looks up.
        each_word: Whether the export predicts each word of a source separately.
        document_options: Whether it splits sentences and keeps markup, by default.
    """
    run = search.run
    data_format = run.modality.format
    groups = run.metadata.groups if data_format.is_joint else ()
    metadata = _describe_search(search) | {
        "format": export_format,
        "lexicons": _describe_lexicons(run, lexicon, include_look_up, search.request.n_best),
        "each_word": each_word,
        "documents": document_options._asdict(),
        "features": data_format.has_features,
        "column_names": _list_column_names() if data_format.has_features else {},
        "groups": sorted(format_group_feature(group) for group in groups),
        "numbering": VARIANT_NUMBER.pattern if data_format.is_lexicon else "",
        "calibration": run.dev_calibration.calibration,
        "penalties": _compute_length_penalties(search.request),
    }
    if isinstance(run, EnsembleRun):
        metadata["mix"] = run.text_decoder.interpolation_weights.tolist()
        metadata["members"] = [_describe_search(member) for member in member_searches]
    return metadata


def _describe_search(search: ExportedSearch) -> dict[str, Any]:
    """Returns the config of a `predict.Searcher`."""
    run = search.run
    decode_settings = search.request.decode
    assert isinstance(run.source, Tokenizer)
    token_counts = np.arange(min(run.source.max_length, run.max_source_length) + 1)
    source_lengths = np.maximum(token_counts + len(run.source.end_ids), 1)
    prefix_lengths = np.zeros_like(token_counts)
    max_lengths = run.text_decoder.compute_max_lengths(
        token_counts, source_lengths, prefix_lengths, decode_settings
    )
    is_exact = decode_settings.search == "exact"
    return {
        "jax": jax.__version__,
        "x64": jax.config.values["jax_enable_x64"],
        "steps": [member.results.get("best_step") for member in run.members or [run]],
        "source": _describe_tokenizer(run.source),
        "target": _describe_tokenizer(run.target),
        "copy": run.tokenizers.use_copy,
        "lists": search.has_n_best_axis,
        "n_best": search.request.n_best,
        "labels": run.text_decoder.has_fixed_length,
        "unknown": decode_settings.unknown,
        "budget": decode_settings.budget,
        "limits": max_lengths.tolist(),
        "max_steps": MAX_EXACT_SEARCH_LENGTH if is_exact else int(max_lengths.max()),
    }


def _describe_tokenizer(tokenizer: Tokenizer) -> dict[str, Any]:
    """Returns the fields of `tokenizer`, and its end ids for programs that tokenize themselves."""
    return {**msgspec.to_builtins(tokenizer), "ending": tokenizer.end_ids}


def _describe_lexicons(
    run: Run, lexicon: Lexicon | None, include_look_up: bool, n_best: int
) -> list[dict[str, Any]]:
    """Returns the tables that are consulted before the model, in order of precedence."""
    tables = [(lexicon, 1.0)] if lexicon else []
    calibration = run.dev_calibration
    if calibration.look_up and calibration.look_up_confidence:
        pair_count = pluralize(len(calibration.look_up), "training pair")
        if include_look_up:
            log.info(f"the export holds {pair_count}, as plain text in {METADATA_FILE}")
            tables.append((calibration.look_up, calibration.look_up_confidence))
        else:
            log.warning(
                f"predict looks up {pair_count} that the export omits, so for those sources their "
                "outputs may differ; --look_up copies the pairs into the export"
            )
    elif include_look_up:
        log.info("this run does not look up its training pairs, so --look_up copies none")
    return [
        {
            "confidence": confidence,
            "targets": {source: targets[:n_best] for source, targets in table.items()},
        }
        for table, confidence in tables
    ]


def _list_column_names() -> dict[str, str]:
    """Returns the standard column name for each variant that `predict` recognizes in a header."""
    options = ReadOptions()
    plural_suffixes = ("", "s")
    text_suffixes = ("", "_text", " text")
    variants = itertools.product(sorted(options.known_column_names), plural_suffixes, text_suffixes)
    return {name: options.canonicalize_name(name) for name in map("".join, variants)}


def _compute_length_penalties(request: DecodeRequest) -> list[float]:
    """Returns the penalty for each output length, or an empty list if there is no penalty."""
    if not request.decode.length_penalty:
        return []
    lengths = np.arange(MAX_OUTPUT_TOKENS + 2)  # From 0 to the longest output with its EOS.
    return list(np.asarray(request.make_length_penalty()(jnp.asarray(lengths))).tolist())
