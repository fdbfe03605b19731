"""The subcommands and their flags: definitions, parsing and help."""

import dataclasses
import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from absl import flags as absl_flags

from seq2seq_jax.errors import UserError, build_choice_error
from seq2seq_jax.log import PROGRAM
from seq2seq_jax.setting_keywords import SETTING_KEYWORDS
from seq2seq_jax.suggestions import build_unknown_name_error

if TYPE_CHECKING:
    from seq2seq_jax.data.corpora import Corpus

HELP_WIDTH = 100


def _make_flag_type(define_flag: Callable[..., object]) -> Callable[[str], Any]:
    """Returns a function from help text to a dataclass field that declares an absl flag."""

    def make_field(help_text: str) -> Any:
        return dataclasses.field(default=None, metadata={"define": define_flag, "help": help_text})

    return make_field


_string = _make_flag_type(absl_flags.DEFINE_string)
_strings = _make_flag_type(absl_flags.DEFINE_multi_string)
_bool = _make_flag_type(absl_flags.DEFINE_bool)
_integer = _make_flag_type(absl_flags.DEFINE_integer)
_float = _make_flag_type(absl_flags.DEFINE_float)


@dataclasses.dataclass(frozen=True)
class ParsedFlags:
    """A parsed command line. Each field after `operands` is a flag, and is None if it is absent."""

    subcommand: str
    operands: Sequence[str]

    # The run.
    experiment: str | None = _string("NAME, NAME:VARIANT or path/to/experiment.py")
    workdir: str | None = _string(
        "the run's output directory (output dir, model dir); by default runs/NAME"
    )
    set: Sequence[str] | None = _strings("KEY=VALUE, such as train.steps=500; repeatable")
    seed: int | None = _integer("seeds the initial parameters, dropout and the order of examples")
    overwrite: bool | None = _bool(
        "trains from scratch, and replaces a saved run once the new one has finished"
    )
    init_from: str | None = _string(
        "a run to fine-tune, or a pretrained checkpoint's hub name or directory"
    )
    distributed: bool | None = _bool("multi-host training; each host runs this command")
    profile: str | None = _string("a directory for a profiler trace of some early steps")
    dry_run: bool | None = _bool(
        "compiles the train step, and prints its memory and work as JSON; it writes nothing"
    )
    accelerator: str | None = _string(
        "for --dry_run, hardware that need not be present, such as h100:8 or v5e:4x4"
    )

    # The data.
    train: str | Sequence[Corpus] | None = _strings(
        "a table, or line-aligned files as SOURCES,TARGETS; each may be a quoted glob or a "
        "directory of shards, and {} matches each group's name. Repeat it, as FILE or NAME=FILE, "
        "for several corpora"
    )
    dev: str | Sequence[Corpus] | None = _strings(
        "the validation (val, valid) file, as --train; selects the best checkpoint"
    )
    test: str | Sequence[Corpus] | None = _strings(
        "as --train; evaluated once training has finished"
    )
    input: str | None = _string("the input file; standard input by default")
    columns: str | None = _strings(
        "such as source:lemma,target:2,group:lang, or id:shop,time:date,known:price"
    )
    header: bool | None = _bool("the first row names the columns (--noheader: it is data)")
    encoding: str | None = _string("of files with no byte-order mark; utf-8 by default")
    media_dir: str | None = _string(
        "the base directory of a table's audio or image paths; by default the table's"
    )
    language: str | None = _string(
        "for a run trained with --joint, the language tag of every input"
    )
    tokens: str | None = _string("such as source:char,target:word; also subword and whole")
    data_dir: str | None = _string(
        "the directory of public datasets; by default $SEQ2SEQ_DATA, or the user's cache"
    )
    cache_dir: str | None = _string(
        "a directory or gs:// URL that keeps the tokenized corpus; by default the user's cache"
    )

    # Several runs.
    seeds: int | None = _integer(
        "trains this many seeds at once, for a confidence interval and an ensemble"
    )
    sweep: Sequence[str] | None = _strings(
        "KEY=A,B,C trains a run for each value; repeat it for a grid search"
    )
    folds: int | None = _integer("cross-validates on this many folds of the training data")
    ensemble: int | None = _integer(
        "trains this many heterogeneous members, and fits their weights on dev"
    )
    joint: bool | None = _bool("trains one model for all groups, with the group as a feature")
    teacher: str | None = _string("a run or an ensemble to distill into this model")
    unlabelled: str | None = _string("a file of sources for the teacher to pseudo-label")
    monolingual: str | None = _string("a file of target-language text, for tagged back-translation")
    reverse: str | None = _string(
        "the run that back-translates --monolingual; by default one is trained first"
    )

    # Decoding.
    search: str | None = _string("beam, exact (provably the best), or mbr (minimum Bayes risk)")
    beam: int | None = _integer("the beam size; 1 is greedy. With it, sample returns the n best")
    n_best: int | None = _integer("the number of sequences to return for each line, as JSON")
    budget: int | None = _integer("the maximum number of exact search steps for one input")
    samples: int | None = _integer("the number of mbr samples for one input")
    utility: str | None = _string("the utility of mbr: edit_distance, exact_match, bleu or chrf")
    length_penalty: float | None = _float("above 0, beam search favors longer outputs")
    min_length: int | None = _integer("the minimum number of output tokens")
    max_length: int | None = _integer("the maximum number of tokens after the prefix")
    no_repeat: int | None = _integer("no n-gram of this size occurs twice in an output")
    unknown: str | None = _string(
        "reject, allow, or replace the unknown token by the most attended source token"
    )
    prefix: str | None = _string("the text that every output starts with")
    lines: int | None = _integer("the number of lines in a language model's output")
    lexicon: str | None = _string("a file of sources and targets that overrides the model")
    glossary: str | None = _string("a table of terms, and translations that outputs must contain")
    each_word: bool | None = _bool("predicts each word of a line separately")
    split_sentences: bool | None = _bool(
        "translates each sentence of a line separately; a translation run does so for long lines, "
        "unless --nosplit_sentences"
    )
    keep_markup: bool | None = _bool(
        "copies indentation, placeholders, URLs and tags to the output; a translation run does so, "
        "unless --nokeep_markup"
    )
    interval: float | None = _float("the coverage of a forecast's prediction interval, such as 0.8")

    # Sampling.
    n: int | None = _integer("the number of samples, for each input line if the model has a source")
    temperature: float | None = _float("0 is greedy, 1 the model's distribution, inf uniform")
    top_k: int | None = _integer("samples from this many of the most probable tokens")
    top_p: float | None = _float("nucleus sampling: the probability mass to sample from")

    # Results.
    output: str | None = _string("the output path; by default in the run directory")
    format: str | None = _string("text or jsonl")
    plot: str | None = _string(
        "a .png, .svg or .pdf file for the forecast, or the first input's attention"
    )
    show: str | None = _string("the comma-separated ids or targets that a forecast's plot shows")
    outputs: str | None = _string(
        "another system's outputs: a line for each row of --test, or a table"
    )
    errors: bool | None = _bool("uses exact search to separate search errors from model errors")
    metric: str | None = _string("the metric to test; by default the first run's first")
    metrics: str | None = _string("such as bleu,chrf++,ter; by default the run's train.metrics")
    look_up: bool | None = _bool("copies the run's lookup table of training pairs into the export")
    quantize: bool | None = _bool("for ONNX, stores int8 weights, and reports their cost on dev")

    def get_present(self, *names: str) -> dict[str, Any]:
        """Returns the values of those flags in `names` that are on the command line."""
        values = {name: getattr(self, name) for name in names}
        return {name: value for name, value in values.items() if value is not None}


_FLAG_METADATA = {
    field.name: field.metadata for field in dataclasses.fields(ParsedFlags) if field.metadata
}
REPEATABLE_FLAGS = ("set", "sweep")
# These flags are repeatable too, in the subcommands that take several corpora.
CORPUS_FLAGS = ("train", "dev", "test", "columns")
CORPUS_SUBCOMMANDS = ("train", "evaluate")
FILE_FLAGS = ("columns", "header", "encoding", "media_dir")
SEARCH_FLAGS = (
    *("search", "beam", "budget", "samples", "utility"),
    *("length_penalty", "min_length", "max_length", "no_repeat", "unknown"),
)
DOCUMENT_FLAGS = ("split_sentences", "keep_markup")
_SAVED_RUN_HELP = {
    "workdir": "the directory of a trained model, with its checkpoints",
    "experiment": "the file that defines the run's custom components or metrics, if it has any",
    "test": "a file to evaluate on, in place of the run's saved test split",
    "seed": "seeds sampling",
}


@dataclasses.dataclass(frozen=True)
class Subcommand:
    """The interface of one subcommand.

    Attributes:
        summary: One line of help.
        flag_names: The flags that it accepts, in the order of its help.
        formats: The valid values of `--format`.
        operands: Its positional arguments, as the usage line shows them. Empty if it has none.
        help_overrides: Help for the flags whose meaning is specific to this subcommand.
    """

    summary: str
    flag_names: tuple[str, ...]
    formats: tuple[str, ...] = ("text", "jsonl")
    operands: str = ""
    help_overrides: Mapping[str, str] = dataclasses.field(default_factory=_SAVED_RUN_HELP.copy)

    def get_flag_help(self) -> dict[str, str]:
        return {
            name: self.help_overrides.get(name, _FLAG_METADATA[name]["help"])
            for name in self.flag_names
        }


SUBCOMMANDS = {
    "train": Subcommand(
        summary="trains or resumes a run, then tests it (the default)",
        flag_names=(
            *("experiment", "workdir", "train", "dev", "test", *FILE_FLAGS, "tokens", "set"),
            *("seed", "seeds", "sweep", "folds", "ensemble", "joint", "teacher", "unlabelled"),
            *(
                "monolingual",
                "reverse",
                "init_from",
                "overwrite",
                "data_dir",
                "cache_dir",
                "distributed",
                "profile",
            ),
            *("dry_run", "accelerator"),
        ),
        help_overrides={},
    ),
    "predict": Subcommand(
        summary="prints an output for each input line, or a forecast as CSV",
        flag_names=(
            *(
                "workdir",
                "input",
                *FILE_FLAGS,
                "language",
                *SEARCH_FLAGS,
                "n_best",
                "prefix",
                "lines",
                "seed",
            ),
            *("format", "interval", "plot", "show", "lexicon", "glossary", "each_word"),
            *(*DOCUMENT_FLAGS, "experiment"),
        ),
        formats=("text", "jsonl", "table", "edits"),
        help_overrides={
            **_SAVED_RUN_HELP,
            "format": "text, jsonl, table (the input rows, with a column of outputs), or edits "
            "(an edit transducer's best alignment)",
        },
    ),
    "sample": Subcommand(
        summary="prints sampled outputs, for each input line if the model has a source",
        flag_names=(
            *("workdir", "n", "prefix", "temperature", "top_k", "top_p", "seed", "lines", "input"),
            *(*FILE_FLAGS, "language", *SEARCH_FLAGS, *DOCUMENT_FLAGS, "format", "experiment"),
        ),
    ),
    "evaluate": Subcommand(
        summary="prints the metrics of a saved run, or of another system's outputs, as JSON",
        flag_names=(
            *("workdir", "test", "outputs", *FILE_FLAGS, "language", *SEARCH_FLAGS),
            *("metrics", "glossary", "errors", "interval", "experiment"),
        ),
    ),
    "score": Subcommand(
        summary="prints the log-probability of each line's target, given its source and features",
        flag_names=("workdir", "input", *FILE_FLAGS, "language", "experiment"),
    ),
    "compare": Subcommand(
        summary="prints a table of runs or output files, each with a significance test against "
        "the first; NAME=RUN labels a row",
        flag_names=("metric", "format", "test", *FILE_FLAGS, *SEARCH_FLAGS, "experiment"),
        formats=("text", "jsonl", "markdown", "latex"),
        operands="RUN RUN ...",
        help_overrides={**_SAVED_RUN_HELP, "format": "text, jsonl, markdown or latex"},
    ),
    "report": Subcommand(
        summary="writes an HTML page: learning curves, accuracy by length, attention, confusions "
        "and the worst errors",
        flag_names=("workdir", "output", "test", *FILE_FLAGS, "experiment"),
    ),
    "export": Subcommand(
        summary="writes the model and its search, to run with only JAX or onnxruntime",
        flag_names=(
            *("workdir", "output", "format", "quantize", "dev", *SEARCH_FLAGS, "n_best"),
            *("lexicon", "columns", "header", "encoding", "look_up", "each_word"),
            *(*DOCUMENT_FLAGS, "experiment"),
        ),
        formats=("jax", "onnx"),
        help_overrides={
            **_SAVED_RUN_HELP,
            "format": "jax, the default, or onnx",
            "dev": "a file to measure the cost of --quantize on, if the run has no saved dev split",
        },
    ),
    "import": Subcommand(
        summary="creates a run from a pretrained T5, BART, Marian or Whisper, on the Hugging Face "
        "Hub or in a directory",
        flag_names=("workdir", "set"),
        operands="NAME_OR_DIRECTORY",
        help_overrides={
            "workdir": "the new run's directory; by default runs/NAME",
            "set": "KEY=VALUE, such as data.source_prefix=summarize: or decode.beam=4; repeatable",
        },
    ),
    "list": Subcommand(
        summary="lists the experiments or, with --experiment, describes each setting",
        flag_names=("experiment",),
        help_overrides={},
    ),
}


def define_flags() -> absl_flags.FlagValues:
    """Returns a private `FlagValues`, so that no flag collides with an importing program's."""
    flag_values = absl_flags.FlagValues()
    for name, metadata in _FLAG_METADATA.items():
        metadata["define"](name, None, metadata["help"], flag_values=flag_values)
    return flag_values


def parse_arguments(arguments: Sequence[str]) -> ParsedFlags:
    """Parses a command line, without the program's name.

    Raises:
        UserError: If the subcommand is unknown, or a flag or operand is invalid for it.
    """
    flag_values = define_flags()
    try:
        _, *positionals = flag_values([PROGRAM, *arguments])
    except absl_flags.UnrecognizedFlagError as error:
        raise _build_unknown_flag_error(error.flagname, arguments) from None
    except absl_flags.Error as error:
        raise UserError(" ".join(str(error).split())) from None

    name, *operands = positionals or ["train"]
    if name not in SUBCOMMANDS:
        if name.isalpha():
            raise build_choice_error("subcommand", name, SUBCOMMANDS)
        raise _build_stray_argument_error(name)
    if operands and not SUBCOMMANDS[name].operands:
        raise _build_stray_argument_error(operands[0])
    _validate_flags(name, flag_values)
    values = flag_values.flag_values_dict()
    if name in CORPUS_SUBCOMMANDS:
        # It imports the readers and NumPy, which `--help` should not wait for.
        from seq2seq_jax.cli.corpus_flags import parse_corpus_flags

        values |= parse_corpus_flags(values)
    else:
        values |= {flag: values[flag][0] for flag in CORPUS_FLAGS if values[flag]}
    return ParsedFlags(subcommand=name, operands=operands, **values)


def format_usage(arguments: Sequence[str]) -> str:
    """Returns the help of the subcommand in `arguments` or, if there is none, of the program."""
    name = _find_subcommand(arguments)
    if name is None:
        entries = [
            _format_help_entry(name, subcommand.summary, name_width=9)
            for name, subcommand in SUBCOMMANDS.items()
        ]
        hint = "SUBCOMMAND --help shows its flags. To begin, try --experiment=reverse."
        return "\n".join([f"usage: {PROGRAM} [SUBCOMMAND] FLAGS", "", *entries, "", hint])

    subcommand = SUBCOMMANDS[name]
    entries = [
        _format_help_entry(f"--{flag_name}", help_text, name_width=17)
        for flag_name, help_text in subcommand.get_flag_help().items()
    ]
    usage = " ".join(filter(None, ["usage:", PROGRAM, name, subcommand.operands, "FLAGS"]))
    return "\n".join([usage, "", textwrap.fill(subcommand.summary, HELP_WIDTH), "", *entries])


def _validate_flags(subcommand_name: str, flag_values: absl_flags.FlagValues) -> None:
    subcommand = SUBCOMMANDS[subcommand_name]
    for name in flag_values:
        flag = flag_values[name]
        if flag.present and name not in subcommand.flag_names:
            accepted_flags = ", ".join(f"--{accepted}" for accepted in subcommand.flag_names)
            raise UserError(f"{subcommand_name} does not take --{name}; it takes {accepted_flags}")
        takes_corpora = name in CORPUS_FLAGS and subcommand_name in CORPUS_SUBCOMMANDS
        if flag.present > 1 and not (name in REPEATABLE_FLAGS or takes_corpora):
            raise UserError(f"--{name} is given {flag.present} times")
        values = flag.value if name in CORPUS_FLAGS and flag.value else [flag.value]
        if "" in values and name != "prefix":
            raise UserError(f"--{name} is empty")
    if flag_values.accelerator and not flag_values.dry_run:
        raise UserError("--accelerator requires --dry_run; training uses the devices that it finds")
    if flag_values.accelerator and flag_values.distributed:
        raise UserError("--accelerator describes all the hosts; remove --distributed")
    if flag_values.format is not None and flag_values.format not in subcommand.formats:
        raise build_choice_error("--format", flag_values.format, subcommand.formats)


def _find_subcommand(arguments: Sequence[str]) -> str | None:
    return next((argument for argument in arguments[:2] if argument in SUBCOMMANDS), None)


def _build_stray_argument_error(argument: str) -> UserError:
    if os.path.isfile(argument):
        return UserError(
            f"stray argument {argument!r}; a file needs its flag, and a glob needs quotes so that "
            "the shell does not expand it, as in --train='shards/*.parquet'"
        )
    return UserError(f"stray argument {argument!r}; a value needs its flag, as in --set KEY=VALUE")


def _build_unknown_flag_error(flag_name: str, arguments: Sequence[str]) -> UserError:
    """Suggests one of the subcommand's flags or, if it takes --set, a setting."""
    subcommand_name = _find_subcommand(arguments) or "train"
    descriptions = {
        f"--{name}": SETTING_KEYWORDS.get(f"decode.{name}", help_text)
        for name, help_text in SUBCOMMANDS[subcommand_name].get_flag_help().items()
    }
    if "--set" in descriptions:
        descriptions |= {f"--set {path}": text for path, text in SETTING_KEYWORDS.items()}
    advice = f"`{subcommand_name} --help` shows its flags"
    return build_unknown_name_error("flag", f"--{flag_name}", descriptions, advice)


def _format_help_entry(name: str, help_text: str, name_width: int) -> str:
    indent = f"  {name:<{name_width}} "
    return textwrap.fill(
        help_text, HELP_WIDTH, initial_indent=indent, subsequent_indent=" " * len(indent)
    )
