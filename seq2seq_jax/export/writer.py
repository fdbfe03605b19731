"""`export_run`: validates the request, and assembles and writes an export's files."""

import contextlib
import importlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from seq2seq_jax.data.readers.options import ColumnSpec
from seq2seq_jax.data.readers.pairs import PathLike
from seq2seq_jax.errors import UserError, describe_error, require, require_extra, validate_choice
from seq2seq_jax.export import directory, quantization_cost, serialization
from seq2seq_jax.export.metadata import ExportedSearch, build_metadata
from seq2seq_jax.export.predict import (
    GLOSSARY_ERROR,
    METADATA_FILE,
    Model,
    Source,
    import_onnxruntime,
)
from seq2seq_jax.export.script import SCRIPT_FILE, build_script
from seq2seq_jax.runs.base import BaseRun, RawSplit
from seq2seq_jax.runs.directory import EXPORT_DIRECTORY
from seq2seq_jax.tasks.text.decode_request import DecodeRequest
from seq2seq_jax.tasks.text.ensemble import EnsembleRun
from seq2seq_jax.tasks.text.run import Run

Format = Literal["jax", "onnx"]


def export_run(
    run: BaseRun,
    output: PathLike | None = None,
    lexicon: RawSplit | None = None,
    each_word: bool = False,
    format: Format = "jax",
    quantize: bool = False,
    dev: RawSplit | None = None,
    look_up: bool = False,
    columns: ColumnSpec | str | None = None,
    header: bool | None = None,
    encoding: str | None = None,
    split_sentences: bool | None = None,
    keep_markup: bool | None = None,
    **options: Any,
) -> Path:
    """Writes a directory whose `predict.py` runs the model and its search without this library.

    An earlier export in the directory is replaced atomically, and any other file is kept.

    Args:
        run: A run that maps text to text (`data.form=pairs`).
        output: The output directory; by default `export` in the run directory.
        lexicon: A file, dictionary or list of pairs to consult before the model. The export
            holds a copy.
        each_word: Whether to predict each word of a source separately.
        format: `"jax"` for `jax.export`, or `"onnx"` for onnxruntime.
        quantize: For ONNX, whether to quantize the weights to int8. The effect on dev is logged.
        dev: The pairs to measure that effect on, if the run directory holds no dev split.
        look_up: Whether to copy the training pairs into the export, if the run looks them up.
        columns: The columns to read from `dev` or, without `dev`, from `lexicon`.
        header: Whether that file has a header row; by default it is detected.
        encoding: That file's encoding.
        split_sentences: The export's default for this argument of `Run.search`.
        keep_markup: Likewise.
        **options: `n_best` and any `decode` setting, such as `beam=5`. The export fixes them.

    Returns:
        The path of the output directory.

    Raises:
        UserError: The run or its search cannot be exported, or the export would overwrite a file
            that it did not write.
    """
    if not isinstance(run, Run) or run.settings.data.form != "pairs":
        raise UserError(
            f"export requires data.form=pairs, but the run has data.form={run.settings.data.form}"
        )
    if options.get("glossary") is not None:
        raise UserError(GLOSSARY_ERROR)
    request = run.text_decoder.make_request(**options)
    document_options = run.resolve_document_options(split_sentences, keep_markup, each_word)
    if request.sampling:
        raise UserError("an export cannot sample; use beam or exact search, as with --beam")
    validate_choice("format", format, Format)
    require(format == "onnx" or not quantize, "--quantize", "--format=onnx")
    require(quantize or dev is None, "--dev", "--quantize, whose cost it measures")
    require(request.n_best == 1 or not each_word, "each_word", "n_best=1")
    layout: dict[str, Any] = {"columns": columns, "header": header, "encoding": encoding}
    layout = {name: value for name, value in layout.items() if value is not None}
    if layout:
        has_file = lexicon is not None or dev is not None
        require(has_file, f"--{next(iter(layout))}", "--lexicon or --dev, which it describes")
    if format == "onnx":
        with require_extra("onnx onnxruntime"):
            importlib.import_module("onnx")
            import_onnxruntime()

    # Tracing is slow, so the output directory and the input files are checked first.
    output_path = run.directory.resolve_output_path(EXPORT_DIRECTORY, output)
    output_directory = output_path.expanduser()
    main_search = _plan_search(run, request, format)
    searches = _list_searches(main_search)
    model_names = [f"{stem}.{format}" for stem in searches]
    directory.validate_directory(output_directory, [*model_names, SCRIPT_FILE, METADATA_FILE])
    if dev is None:
        lexicon = run.read_lexicon(lexicon, **layout)
    else:
        lexicon = run.input_reader.read_lexicon_for_table(lexicon, layout)
    dev_examples = quantization_cost.read_dev_examples(run, dev, layout) if quantize else []

    metadata = build_metadata(
        main_search,
        searches.values(),
        export_format=format,
        lexicon=lexicon,
        include_look_up=look_up,
        each_word=each_word,
        document_options=document_options,
    )
    files = {SCRIPT_FILE: build_script()}
    for stem, search in searches.items():
        if format == "onnx":
            files |= serialization.serialize_for_onnx(search.run, search.request, stem, quantize)
        else:
            files |= serialization.serialize_for_jax(
                search.run, search.request, stem, search.has_n_best_axis
            )
    files = directory.build_files(files, metadata)

    if format == "onnx":
        with _load_in_onnxruntime(files) as model:
            if dev_examples:
                options |= {"lexicon": lexicon, "each_word": each_word, "look_up": look_up}
                options |= {"split_sentences": split_sentences, "keep_markup": keep_markup}
                quantization_cost.log_quantization_cost(run, model, dev_examples, options)
    directory.write_export(output_directory, files)
    return output_path


def _plan_search(run: Run, request: DecodeRequest, export_format: Format) -> ExportedSearch:
    # The members of an ensemble need the prefix input, to score each other's outputs.
    is_best_only = request.n_best == 1 and not isinstance(run, EnsembleRun)
    return ExportedSearch(run, request, has_n_best_axis=export_format == "onnx" or not is_best_only)


def _list_searches(main_search: ExportedSearch) -> dict[str, ExportedSearch]:
    """Returns each search to serialize, by the stem of its file name."""
    run = main_search.run
    if not isinstance(run, EnsembleRun):
        return {"search": main_search}
    searches = {}
    for number, member in enumerate(run.members, start=1):
        request = run.text_decoder.make_member_request(member, main_search.request)
        searches[f"member_{number}"] = ExportedSearch(member, request, has_n_best_axis=True)
    return searches


@contextlib.contextmanager
def _load_in_onnxruntime(files: Mapping[str, bytes]) -> Iterator[Model]:
    """Yields the export, loaded from a temporary directory, once it has run on one input.

    Raises:
        UserError: onnxruntime cannot run it, as when it has no kernel for an operation's dtype.
    """
    with tempfile.TemporaryDirectory(prefix="seq2seq_export_") as temporary_directory:
        try:
            for name, content in files.items():
                Path(temporary_directory, name).write_bytes(content)
        except OSError as error:
            raise UserError(
                f"cannot test the export in {temporary_directory}: {describe_error(error)}; set "
                "TMPDIR to another directory"
            ) from None
        try:
            model = Model(temporary_directory, warn=lambda message: None)
            for searcher in model.searchers:
                searcher.score([Source(line_number=1, text="a")], targets=["a"])
        except Exception as error:  # onnxruntime's errors have no base class of their own.
            raise UserError(
                f"onnxruntime cannot run this model ({describe_error(error)}); use --format=jax"
            ) from error
        yield model
