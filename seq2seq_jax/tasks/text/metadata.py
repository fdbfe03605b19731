"""The saved metadata of a run whose outputs are text."""

import dataclasses
from collections.abc import Hashable

from seq2seq_jax.data.tokenizer import EMPTY_TOKENIZER, Tokenizer
from seq2seq_jax.data.tokenizer_pair import TokenizerPair
from seq2seq_jax.metrics.statistics import SymbolSplitter
from seq2seq_jax.metrics.transcripts import TranscriptSplitter
from seq2seq_jax.runs.metadata import RunMetadata
from seq2seq_jax.tasks.media.readers import AnyMediaReader
from seq2seq_jax.tasks.text.baselines import Baselines


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextMetadata(RunMetadata):
    """Adds what was fitted to the train split. The fields are the keys of vocabularies.json.

    Attributes:
        source: The source tokenizer. It is empty if the sources are files.
        target: The target tokenizer.
        reader: The feature extractor, if the sources are files.
        baselines: The statistics that the baselines need. None for running text.
        usual_source_length: The number of tokens that 95% of the training sources do not exceed,
            without EOS. It is 0 for an imported model, and is saved in settings.json.
    """

    source: Tokenizer = EMPTY_TOKENIZER
    target: Tokenizer = EMPTY_TOKENIZER
    reader: AnyMediaReader | None = None
    baselines: Baselines | None = None
    usual_source_length: int = 0

    @property
    def tokenizers(self) -> TokenizerPair:
        """The source tokenizer or reader, together with the target tokenizer."""
        use_copy = self.settings.model.has_copy_outputs
        return TokenizerPair(self.reader or self.source, self.target, use_copy=use_copy)

    @property
    def is_transcription(self) -> bool:
        """Whether the outputs are transcripts of speech, and not labels or other text."""
        has_labels = self.target.unit == "whole" or self.target.end == "none"
        return self.settings.data.form == "audio" and not has_labels

    @property
    def metric_tokenizer(self) -> SymbolSplitter:
        if not self.is_transcription:
            return self.target.split_symbols
        # Word tokens may be phones, for which case and punctuation are significant.
        if self.target.unit == "word":
            return TranscriptSplitter("verbatim")
        return TranscriptSplitter("char" if self.target.unit == "char" else "word")

    def get_metric_unit(self, metric: str) -> Hashable:
        if metric == "perplexity":
            return self.target.unit, frozenset(self.target.vocabulary)
        return super().get_metric_unit(metric)
