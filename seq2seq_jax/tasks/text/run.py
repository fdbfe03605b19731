"""`Run`: a trained model whose outputs are text.

`Run` is a facade. `inputs.py` reads its arguments, `predictor.py` and `text_decoder.py` predict,
`scorer.py` scores, `evaluation.py` computes metrics, and `array_conversion.py` converts texts.
"""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from seq2seq_jax.array_types import Variables
from seq2seq_jax.data import validation
from seq2seq_jax.data.batching import Batch, BatchConfig, BatchSource
from seq2seq_jax.data.corpora import is_corpus_list
from seq2seq_jax.data.examples import Example
from seq2seq_jax.data.readers.inputs import are_tab_separated
from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.data.readers.pairs import PathLike
from seq2seq_jax.data.tokenizer import Tokenizer
from seq2seq_jax.data.tokenizer_pair import TokenizedExamples
from seq2seq_jax.errors import UserError
from seq2seq_jax.experiment import Experiment
from seq2seq_jax.input_limits import MAX_SAMPLES
from seq2seq_jax.log import log
from seq2seq_jax.metrics.example_results import ExampleResults
from seq2seq_jax.models.ctc import CTCHead
from seq2seq_jax.models.edit_transducer import EditHead
from seq2seq_jax.models.factory import build_model
from seq2seq_jax.runs.base import BaseRun, RawSplit
from seq2seq_jax.runs.directory import LOOK_UP_FILE, RunDirectory
from seq2seq_jax.runs.results import Results
from seq2seq_jax.tasks.text import array_conversion
from seq2seq_jax.tasks.text.corpus_reader import read_corpora
from seq2seq_jax.tasks.text.decode_request import DecodeRequest
from seq2seq_jax.tasks.text.dev_calibration import DevCalibration, DevCalibrationReader, Lexicon
from seq2seq_jax.tasks.text.documents.run_adapter import DocumentPredictor, resolve_document_options
from seq2seq_jax.tasks.text.documents.translator import DocumentOptions
from seq2seq_jax.tasks.text.edit_alignment import Edit, EditAligner
from seq2seq_jax.tasks.text.evaluation import Evaluator, select_precompile_subset
from seq2seq_jax.tasks.text.glossary import Glossary, RawGlossary, select_layout
from seq2seq_jax.tasks.text.inputs import (
    InputReader,
    Inputs,
    pop_layout,
    validate_not_string,
    validate_source_lengths,
)
from seq2seq_jax.tasks.text.metadata import TextMetadata
from seq2seq_jax.tasks.text.modality import Modality
from seq2seq_jax.tasks.text.predictor import (
    Predictor,
    resolve_seed,
    sample_in_chunks,
    warn_if_truncated,
    warn_if_unknown_banned,
    warn_if_unproven,
)
from seq2seq_jax.tasks.text.scorer import Scorer
from seq2seq_jax.tasks.text.text_decoder import Output, TextDecoder


class Run(BaseRun):
    """A trained model whose outputs are text. `load`, `train` and `import_run` return one.

    An input is a line as the `predict` subcommand reads it: a source, then a tab and features if
    the model has them. For a language model it is the start of a text, and for audio and images it
    is a path. In place of a list of inputs, a method also takes a DataFrame or a list of
    dictionaries, with `columns=` to say which column has which role.

    Attributes:
        model: A plain Flax module. With several seeds, it is their ensemble.
        variables: What `model.apply` takes.
        weights: The parameters alone, `variables["params"]`.
        source: The source tokenizer or, for audio and images, the file reader.
        target: The target tokenizer.
        settings: All the settings, including those that were chosen from the data.
        results: The content of results.json.
        members: The run of each seed or ensemble member, if there are several.

    Example:
        `seq2seq_jax.load("runs/reverse").predict(["24691"], beam=5)`
    """

    metadata: TextMetadata

    def __init__(
        self,
        modality_type: type[Modality],
        directory: RunDirectory,
        metadata: TextMetadata,
        experiment: Experiment,
    ) -> None:
        settings = metadata.settings
        self.modality = modality_type.from_settings(settings)
        self.tokenizers = metadata.tokenizers
        self.source = self.tokenizers.source
        self.target = self.tokenizers.target

        frontend, input_size = self.modality.get_frontend(self.source)
        model = build_model(
            settings.model, input_size, len(self.target), experiment.parts, frontend
        )
        model = model.clone(prompt=self.target.encode_prompt(settings.data.language))
        empty_sources = self.tokenizers.encode_sources(self.tokenizers.tokenize([Example("", "")]))
        dummy_source = empty_sources.pad_batch(np.zeros(1, int), 1)
        super().__init__(directory, metadata, experiment, model, dummy_source)

        self.text_decoder = TextDecoder(
            settings, self.tokenizers, self.inference, metadata.output_limit
        )
        self.scorer = Scorer(self.tokenizers, self.inference)
        self._aligner = EditAligner(self.tokenizers, self.inference)
        self._calibration_reader = DevCalibrationReader()
        self._logged_notices: set[str] = set()

    # Prediction.

    def predict(self, inputs: Inputs, **options: Any) -> list[str]:
        """Returns the best output text for each input.

        Args:
            inputs: A list of inputs, or a table.
            **options: The keyword arguments of `search`, such as `beam=5`.
        """
        return [outputs[0].text for outputs in self.search(inputs, **options)]

    def search(
        self,
        inputs: Inputs,
        prefix: str = "",
        seed: int | None = None,
        first: int = 1,
        lexicon: RawSplit | None = None,
        each_word: bool = False,
        look_up: bool = True,
        times: bool = False,
        split_sentences: bool | None = None,
        keep_markup: bool | None = None,
        **options: Any,
    ) -> list[list[Output]]:
        """Returns the n-best list for each input, with tokens and scores.

        Args:
            inputs: A list of inputs, or a table.
            prefix: Text that every output is forced to start with.
            seed: The seed for sampling and for `search="mbr"`. The default is 0.
            first: The number of the first input, from 1, for messages and for its PRNG key.
            lexicon: Pairs that take precedence over the model: a file, anything else that `train`
                accepts as a split, or the result of `read_lexicon`.
            each_word: Whether to predict each word of an input separately.
            look_up: If false, the training pairs are never looked up, even if dev selected that.
            times: Whether to give each output its `words`, with timestamps. It requires audio and
                a CTC head.
            split_sentences: Whether to predict each sentence of an input separately, and join the
                outputs. By default, a translation run does so for an unusually long input.
            keep_markup: Whether to copy outer whitespace, list markers, placeholders, URLs, code
                and tags to the output. By default, a translation run does, and any run with
                `split_sentences=True`.
            **options: `n_best`; `attention=True`; any `decode` setting, such as `beam=5`; and
                `temperature`, `top_k` or `top_p`, which select sampling. Also `columns`, `header`,
                `encoding` and `media_dir`, which say how to read `inputs` and `lexicon`; and
                `language`, the group of every input of a joint run. With
                `glossary`, a path or a mapping from terms to translations, an output contains the
                translation of each term in its source.

        Returns:
            For each input, up to `n_best` outputs, best first. Each is a named tuple with `text`,
            `tokens`, `log_prob`, `score`, `ended`, `attention`, `proven`, `confidence`,
            `looked_up`, `words` and `unknown_banned`.

        Raises:
            UserError: If an input or an option is invalid, or does not apply to this model.
        """
        reader = self.input_reader
        lines, lexicon = reader.read_inputs_and_lexicon(inputs, lexicon, pop_layout(options))
        request = self.text_decoder.make_request(**options)
        request = request._replace(times=times, first_key_index=first - 1)
        self._validate_search_arguments(request, prefix, seed, has_lexicon=lexicon is not None)
        seed = resolve_seed(seed)
        if each_word:
            reader.validate_text_sources("each_word")
            if request.glossary is not None:
                raise UserError("a glossary cannot be combined with each_word")
        document_options = self.resolve_document_options(split_sentences, keep_markup, each_word)
        data_format = self.modality.format
        if self.modality.has_source and not data_format.has_features and are_tab_separated(lines):
            log.warning("tabs in inputs are read as spaces; pass a table as a DataFrame")

        calibration = self.dev_calibration
        if not look_up:
            calibration = calibration._replace(look_up=None)
        predictor = self._make_predictor(calibration, lexicon)
        queries = [data_format.make_query(line, prefix) for line in lines]
        tokenize = functools.partial(
            reader.tokenize_and_validate, first_number=first, target_name="prefix"
        )
        if each_word:
            n_best_lists = predictor.predict_each_word(queries, request, seed, tokenize)
        elif document_options.is_enabled:
            documents = DocumentPredictor(predictor, reader, document_options, self._logged_notices)
            n_best_lists = documents.predict(lines, queries, request, seed, first)
        else:
            n_best_lists = predictor.predict(tokenize(queries), request, seed)

        best_outputs = [outputs[0] for outputs in n_best_lists]
        warn_if_truncated(best_outputs, first)
        warn_if_unproven(best_outputs, request.decode.budget, first)
        warn_if_unknown_banned(best_outputs, first)
        return n_best_lists

    def sample(self, inputs: Inputs = ("",), n: int = 1, **options: Any) -> list[str]:
        """Returns sampled texts: `n` for the first input, then `n` for the next, and so on.

        Args:
            inputs: A list of inputs, or a table. The default suits a language model.
            n: The number of samples for each input.
            **options: The keyword arguments of `search`, such as `temperature`, `top_k`, `top_p`
                and `seed`. With `beam` or `search`, it returns the `n` best outputs instead.
        """
        return [output.text for outputs in self.draw(inputs, n, **options) for output in outputs]

    def draw(self, inputs: Inputs, n: int = 1, **options: Any) -> list[list[Output]]:
        """Returns `n` samples for each input, with tokens and scores as from `search`.

        The arguments are those of `sample`.
        """
        lines = self.input_reader.read_inputs(inputs, pop_layout(options))
        if n < 1 or n * len(lines) > MAX_SAMPLES:
            raise UserError(
                f"n must be at least 1, for at most {MAX_SAMPLES:,} samples in all, not {n}"
            )
        if not selects_sampling(options):
            return self.search(lines, n_best=n, **options)
        rules = self.target.generation
        if not (rules and rules.sampling):  # Such a checkpoint samples at its own temperature.
            options.setdefault("temperature", 1.0)
        seed = resolve_seed(options.pop("seed", None))
        first_number = options.pop("first", 1)
        search = functools.partial(self.search, **options)
        return sample_in_chunks(search, lines, n, seed, first_number)

    def read_lexicon(self, given: RawSplit | None, **layout: Any) -> Lexicon | None:
        """Reads a lexicon once, to pass as `lexicon=` to many calls.

        A source is looked up verbatim and, failing that, as the model normalizes it.

        Args:
            given: The lexicon: a file, a dictionary, or anything else that `train` accepts as a
                split.
            **layout: How to read a table: `columns`, `header` and `encoding`.

        Returns:
            A read-only mapping from each source to its targets, most frequent first.
        """
        return self.input_reader.read_lexicon(given, layout)

    def read_glossary(self, glossary: RawGlossary, **layout: Any) -> Glossary:
        """Reads and validates a glossary once, to pass as `glossary=` to many calls.

        Args:
            glossary: The path of a table of terms and their translations, or a mapping.
            **layout: How to read the table: `columns`, `header` and `encoding`.

        Raises:
            UserError: If a term has two translations, or the model cannot generate one.
        """
        return self.text_decoder.read_glossary(glossary, **layout)

    # Scoring and analysis.

    def score(self, inputs: Inputs, targets: Inputs | None = None, **layout: Any) -> list[float]:
        """Returns the natural log of the probability of each target and its EOS, given its input.

        Args:
            inputs: A list of inputs. Without `targets`, a table or a list of pairs that has both;
                or, for a language model, lines, each of which is scored on its own.
            targets: The target for each input.
            **layout: How to read a table: `columns`, `header` and `media_dir`.
        """
        return self.score_examples(self.input_reader.read_pairs(inputs, targets, layout))

    def score_examples(self, examples: Sequence[Example], first_number: int = 1) -> list[float]:
        """Returns `score` for cleaned examples, which messages number from `first_number`."""
        tokenized = self.input_reader.tokenize_and_validate(examples, first_number)
        self.modality.batcher.validate_lengths(tokenized)
        describe_pair = validation.make_pair_describer(examples, first_number)
        validation.validate_label_counts(
            tokenized, self.model.decoder.output_length, describe_pair, skip_empty=False
        )
        log_probs: list[float] = self.scorer.compute_log_probs(self.variables, tokenized).tolist()
        return log_probs

    def evaluate(self, examples: RawSplit, **options: Any) -> Results:
        """Returns the run's metrics on some pairs, with the same keys as `results`.

        Args:
            examples: A list of pairs, a table, or a list of `Corpus`. Each pair counts as one
                example, unless the run has `data.alternatives`.
            **options: Any `decode` setting, such as `beam=5`; `glossary`; and `columns`, `header`
                and `media_dir`. `metrics=["bleu", "ter"]` replaces the run's metrics. With
                `errors=True`, exact search also separates search errors from model errors.
        """
        validate_not_string(examples)
        results, _ = self.evaluate_file(examples, **options)
        return results

    def align(self, inputs: Inputs, targets: Inputs, **layout: Any) -> list[list[Edit]]:
        """Returns an edit decoder's most probable edit sequence from each input to its target.

        Args:
            inputs: A list of inputs, or a table.
            targets: The target for each input.
            **layout: How to read a table: `columns` and `header`.

        Returns:
            For each input, a list of edits. Each has a `kind` (insert, replace, copy or delete), a
            `source` token and an `output` token.

        Raises:
            UserError: Unless this is a single model with `model.head=edit`.
        """
        if self.members or not isinstance(self.model.head, EditHead):
            raise UserError(
                "an alignment requires one model with model.head=edit, such as an ensemble's member"
            )
        reader = self.input_reader
        examples = reader.tokenize_and_validate(reader.read_pairs(inputs, targets, layout))
        return self._aligner.align(self.variables, examples)

    def encode(self, inputs: Inputs, **layout: Any) -> Float[np.ndarray, "sources hidden"]:
        """Returns the encoder's context vector for each input.

        Args:
            inputs: A list of inputs, or a table.
            **layout: How to read a table: `columns`, `header` and `media_dir`.

        Raises:
            UserError: If the model has no encoder.
        """
        if self.model.encoder is None:
            raise UserError("this model has no encoder, and so no context vectors")
        reader = self.input_reader
        examples = reader.tokenize_and_validate(reader.read_queries(inputs, layout))
        self.modality.batcher.validate_lengths(examples)
        sources = self.tokenizers.encode_sources(examples)
        return self.inference.compute_context_vectors(self.variables, sources)

    # Arrays, for calling `model` directly.

    def to_arrays(self, inputs: Inputs, targets: Inputs | None = None, **layout: Any) -> Batch:
        """Returns texts as one padded batch, for `run.model`.

        Args:
            inputs: A list of inputs, or a table.
            targets: The target for each input. By default the targets are empty.
            **layout: How to read a table: `columns`, `header` and `media_dir`.

        Returns:
            A batch whose `source` and `target` each unpack as `ids, mask`. Each sequence ends with
            EOS.

        Example:
            `run.model.apply(run.variables, *run.to_arrays(["123"]).source, method="encode")`
        """
        reader = self.input_reader
        examples: Sequence[Example]
        if targets is None and self.modality.has_source:
            examples = reader.read_queries(inputs, layout)
        else:
            examples = reader.read_pairs(inputs, targets, layout)
        return array_conversion.pad_examples(
            self.tokenizers, reader.tokenize_and_validate(examples)
        )

    def to_texts(self, ids: ArrayLike, inputs: Inputs | None = None) -> list[str]:
        """Returns the text of each row of target ids, up to its first EOS.

        Args:
            ids: Target ids of shape (batch, time), such as a search's `tokens[:, 0]`.
            inputs: The input of each row. A model that copies requires them, and they restore the
                source's trailing `data.padding`.
        """
        queries = None if inputs is None else self.input_reader.read_queries(inputs, layout={})
        return array_conversion.detokenize_ids(self.tokenizers, np.asarray(ids), queries)

    # Collaborators and capabilities, for the rest of the package.

    @property
    def input_reader(self) -> InputReader:
        return InputReader(self.modality, self.metadata, self.max_source_length)

    @property
    def dev_calibration(self) -> DevCalibration:
        return self._calibration_reader.read(self.directory, self.results)

    @property
    def evaluator(self) -> Evaluator:
        return self._make_evaluator(self.dev_calibration)

    @property
    def attends(self) -> bool:
        return self.model.attends

    @property
    def max_source_length(self) -> int:
        """The maximum number of source tokens that the head, or every member's head, accepts."""
        runs: Sequence[Run] = self.members or [self]
        return min(int(run.model.head.max_source_length) for run in runs)

    @property
    def word_timing_run(self) -> Run | None:
        """For audio, this run or the first member whose CTC head can give word timestamps."""
        if self.settings.data.form != "audio":
            return None
        runs: Sequence[Run] = self.members or [self]
        return next((run for run in runs if isinstance(run.model.head, CTCHead)), None)

    def resolve_document_options(
        self, split_sentences: bool | None, keep_markup: bool | None, each_word: bool
    ) -> DocumentOptions:
        """Returns how `search` treats the sentences and markup of an input, given its arguments."""
        return resolve_document_options(
            self.metadata,
            self.text_decoder.has_fixed_length,
            split_sentences,
            keep_markup,
            each_word,
        )

    def get_attended_tokens(self, source: str) -> list[str] | None:
        """Returns the source token of each attention column, or None if sources are media files."""
        if not isinstance(self.source, Tokenizer):
            return None
        tokens = self.source.reverse_if_backwards(self.source.tokenize_text(source))
        if isinstance(self.model.head, EditHead):  # It reads features as a set, without attention.
            return list(tokens)
        return [*tokens, *self.source.tokenize_features(source)]

    # The interface of `BaseRun`, for training and the subcommands.

    def read_split(self, raw_split: RawSplit, **layout: Any) -> TokenizedExamples:
        reader = self.input_reader
        options = ReadOptions(**layout)
        if is_corpus_list(raw_split):
            reader.validate_text_sources("a list of corpora")
            return reader.tokenize(list(read_corpora(self.modality.format, raw_split, options)))
        return reader.tokenize(list(reader.read_examples(raw_split, options)))

    def count_distinct_sources(self, split: TokenizedExamples) -> int:
        return len({example.source for example in split.pairs})

    def make_training_batches(
        self, split: TokenizedExamples, batch_config: BatchConfig
    ) -> tuple[int, BatchSource]:
        batcher = self.modality.batcher
        is_trainable = batcher.select_trainable(split, self.settings.data.max_length)
        split = split.take(np.flatnonzero(is_trainable))
        sources = self.tokenizers.encode_sources(split)
        targets = self.tokenizers.encode_targets(split)
        example_count = batcher.compute_size(sources, targets).example_count
        return example_count, batcher.make_training_batches(sources, targets, batch_config)

    def evaluate_file(self, file: RawSplit, **options: Any) -> tuple[Results, ExampleResults]:
        layout = pop_layout(options)
        if isinstance(options.get("glossary"), str | os.PathLike):
            options["glossary"] = self.read_glossary(options["glossary"], **select_layout(layout))
        examples = self.read_split(file, **layout)
        validate_source_lengths(examples, self.max_source_length)
        return self.evaluator.evaluate(examples, **options)

    def evaluate_test(
        self, split: TokenizedExamples, dev: TokenizedExamples, lookup_examples: Sequence[Example]
    ) -> tuple[Results, ExampleResults]:
        calibration, dev_metrics = self._make_evaluator().fit_calibration(dev, lookup_examples)
        if calibration.look_up:
            self.directory.write_json(LOOK_UP_FILE, calibration.look_up)
        evaluator = self._make_evaluator(calibration)
        request = self.text_decoder.make_request()
        results, example_results = evaluator.compute_metrics(split, request, evaluator.metric_names)
        return results | {"tuning": calibration.to_results(), "dev": dev_metrics}, example_results

    def evaluate_without_lookup(
        self, split: TokenizedExamples, dev: TokenizedExamples
    ) -> dict[str, float]:
        return self._make_evaluator().evaluate_briefly(split)

    def evaluate_dev(self, split: TokenizedExamples) -> dict[str, float]:
        return self._make_evaluator().evaluate_checkpoint(split)

    def precompile_dev_evaluation(self, variables: Variables, split: TokenizedExamples) -> None:
        subset = select_precompile_subset(split)
        if subset is not None and self.modality.has_source:
            self.variables = variables
            self.evaluator.precompile(subset)

    def _make_predictor(
        self, calibration: DevCalibration, lexicon: Lexicon | None = None
    ) -> Predictor:
        decode_fn = functools.partial(self.modality.decode, self)
        return Predictor(decode_fn, self.tokenizers, calibration, lexicon)

    def _make_evaluator(self, calibration: DevCalibration | None = None) -> Evaluator:
        """Returns an evaluator. Without a `calibration`, it evaluates the model alone."""
        predictor = self._make_predictor(calibration or DevCalibration())
        return Evaluator(self, self.modality, self.text_decoder, self.scorer, predictor)

    def _validate_search_arguments(
        self, request: DecodeRequest, prefix: str, seed: int | None, has_lexicon: bool
    ) -> None:
        if request.times and not self.word_timing_run:
            raise UserError("times=True requires an audio run with model.head=ctc")
        if seed is not None and not request.sampling:
            raise UserError(f"seed={seed} requires sampling, or search=mbr")
        if has_lexicon and (prefix or request.returns_samples):
            raise UserError("a lexicon cannot be combined with a prefix or sampling")
        if prefix and (self.target.end == "none" or not self.model.head.autoregressive):
            raise UserError("a prefix requires a model that chooses the length of its output")


def selects_sampling(options: Mapping[str, Any]) -> bool:
    """Returns whether `Run.draw` samples with these options, as opposed to listing the n best."""
    return "beam" not in options and "search" not in options


def validate_can_plot(run: Run) -> None:
    if not run.attends:
        raise UserError("a plot requires a forecast, or a model that attends to a source")


def plot_attention(run: Run, source: PathLike, file: PathLike, **options: Any) -> None:
    """Plots the attention of the best output for one source.

    Args:
        run: A run whose model has attention.
        source: A text, or the path of an audio, image or video file.
        file: The path to write. It must end in .png, .svg or .pdf.
        **options: The keyword arguments of `Run.search`, except `lexicon` and `each_word`.

    Raises:
        UserError: If the model has no attention, or the source is not decoded in one piece.
    """
    validate_can_plot(run)
    if options.get("lexicon") is not None:
        raise UserError("a plot shows the model's own output, and takes no lexicon")
    if options.get("each_word"):
        raise UserError("a plot shows the entire source, and takes no each_word")
    [query] = run.input_reader.read_queries([os.fspath(source)], pop_layout(options))
    [[output, *_]] = run.search([query.source], attention=True, look_up=False, **options)
    if output.attention is None and isinstance(run.source, Tokenizer):
        raise UserError(
            "a plot shows one search, but this source is split or has markup; pass "
            "--nosplit_sentences and --nokeep_markup"
        )
    if output.attention is None:
        raise UserError("a plot requires a shorter segment, such as talk.wav#t=0,5")
    run.modality.plot_attention(output, query.source, run, file)
