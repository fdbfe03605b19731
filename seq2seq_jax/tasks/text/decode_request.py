"""`DecodeRequest`: the validated options of one call that decodes."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from seq2seq_jax import config
from seq2seq_jax.config import SEARCH_OPTIONS, DecodeSettings, Settings
from seq2seq_jax.data.generation_rules import GenerationRules
from seq2seq_jax.decoding.length_penalty import LengthPenalty, average_penalty, wu_penalty
from seq2seq_jax.decoding.sampling import Sampling
from seq2seq_jax.errors import UserError, require
from seq2seq_jax.input_limits import MAX_BEAM_SIZE
from seq2seq_jax.models.ensemble import Ensemble
from seq2seq_jax.models.seq2seq import Seq2Seq
from seq2seq_jax.tasks.text.glossary import Glossary
from seq2seq_jax.tasks.text.validation import validate_decode_settings, validate_exact_search
from seq2seq_jax.tasks.validation import has_fixed_output_length

_LENGTH_PENALTIES = {"wu": wu_penalty, "average": average_penalty}
# These `decode` settings are traced arguments, or apply outside the compiled search.
_NON_STATIC_SETTINGS = ("length_penalty", "max_length", "samples", "utility")


class DynamicDecodeParams(NamedTuple):
    """The traced arguments of a compiled search, which can change without recompiling.

    Attributes:
        length_penalty: The exponent of the length penalty.
        temperature: The sampling temperature.
        top_p: The nucleus size, or None for no nucleus, which saves sorting the vocabulary.
        seed: The seed for sampling.
    """

    length_penalty: float
    temperature: float
    top_p: float | None
    seed: np.uint32


class DecodeRequest(NamedTuple):
    """Which search to run, and what it returns.

    Attributes:
        decode: The run's `decode` settings, with the caller's overrides.
        n_best: The number of outputs for each input.
        attention: Whether outputs include their attention.
        sampling: The distribution to sample from, or None to maximize. MBR also samples.
        times: Whether outputs include word timestamps.
        forced_length: Tokens before each output that the length penalty counts, such as BART's <s>.
        first_key_index: The index of the first query's PRNG key, for input that arrives in chunks.
        glossary: The terms whose translations each output must contain.
    """

    decode: DecodeSettings
    n_best: int = 1
    attention: bool = False
    sampling: Sampling | None = None
    times: bool = False
    forced_length: int = 0
    first_key_index: int = 0
    glossary: Glossary | None = None

    @property
    def needs_attention(self) -> bool:
        return self.attention or self.decode.unknown == "replace"

    @property
    def returns_samples(self) -> bool:
        """Whether each output is a random sample, and not the best by some score."""
        return self.sampling is not None and self.decode.search != "mbr"

    def accepts_output(self, source_text: str, output_text: str) -> bool:
        """Returns whether an output has every translation that the glossary requires of it."""
        return self.glossary is None or not self.glossary.find_missing(source_text, output_text)

    def get_dynamic_params(self, seed: int = 0) -> DynamicDecodeParams:
        sampling = self.sampling or Sampling()
        return DynamicDecodeParams(
            length_penalty=float(self.decode.length_penalty),
            temperature=float(sampling.temperature),
            top_p=float(sampling.top_p) if sampling.top_p < 1 else None,
            seed=np.uint32(seed),
        )

    def get_static_request(self) -> DecodeRequest:
        """Returns the part that `jit` specializes on, with defaults in all other fields."""
        defaults = {name: getattr(DecodeSettings, name) for name in _NON_STATIC_SETTINGS}
        return self._replace(
            decode=dataclasses.replace(self.decode, **defaults),
            sampling=Sampling(top_k=self.sampling.top_k) if self.sampling else None,
            first_key_index=0,
            glossary=None,
        )

    def make_length_penalty(self, alpha: float | None = None) -> LengthPenalty:
        """Returns the length penalty, with `alpha` in place of `decode.length_penalty` if given."""
        if alpha is None:
            alpha = float(self.decode.length_penalty)
        length_penalty = _LENGTH_PENALTIES[self.decode.penalty_form](alpha)
        return lambda lengths: length_penalty(lengths + self.forced_length)


def build_decode_request(
    settings: Settings,
    model: Seq2Seq | Ensemble,
    rules: GenerationRules | None,
    n_best: int,
    attention: bool,
    options: Mapping[str, Any],
) -> DecodeRequest:
    """Validates a caller's options, and merges them with the run's settings.

    Args:
        settings: The run's settings.
        model: The run's model.
        rules: An imported model's generation config, which may sample by default.
        n_best: The number of outputs for each input. The beam grows to it, unless `beam` is given.
        attention: Whether outputs include their attention.
        options: Overrides of the `decode` settings, by name. Any of `temperature`, `top_k` and
            `top_p` selects sampling.

    Raises:
        UserError: If an option is invalid, or does not apply to this search or this model.
    """
    overrides = {name: value for name, value in options.items() if name not in Sampling._fields}
    sampling_options = {name: options[name] for name in Sampling._fields if name in options}
    selects_search = n_best > 1 or "beam" in options or "search" in options
    if rules and rules.sampling and (sampling_options or not selects_search):
        sampling_options = Sampling(*rules.sampling)._asdict() | sampling_options
    is_sampling = bool(sampling_options)

    decode = _override_decode_settings(settings, overrides, n_best, is_sampling)
    if rules and decode.search == "exact":
        validate_exact_search(rules)
    validate_decode_settings(settings, decode, model)
    if (is_sampling or n_best > 1) and not model.head.autoregressive:
        raise UserError(
            "n_best and sampling require an autoregressive head, but this model's head produces "
            "one output"
        )
    _validate_n_best(n_best, decode)
    if is_sampling and (decode.beam > 1 or decode.search == "exact"):
        search_option = f"beam={decode.beam}" if decode.beam > 1 else "search=exact"
        raise UserError(
            f"{search_option} finds the most probable outputs, and takes no "
            f"{next(iter(sampling_options))}"
        )
    sampling = Sampling(**sampling_options)
    sampling.validate()
    return DecodeRequest(
        decode=decode,
        n_best=n_best,
        attention=attention,
        sampling=sampling if is_sampling or decode.search == "mbr" else None,
        forced_length=rules.forced_length if rules else 0,
    )


def validate_glossary_model(settings: Settings, model: Seq2Seq | Ensemble) -> None:
    """Raises `UserError` unless a glossary can constrain the outputs of this model."""
    form = settings.data.form
    require(form == "pairs", "a glossary", f"a run whose sources are text, not data.form={form}")
    require(
        model.head.autoregressive
        and not has_fixed_output_length(model)
        and settings.data.target_tokens != "whole",
        "a glossary",
        "an autoregressive model that chooses the length of its output",
    )


def validate_glossary_search(request: DecodeRequest) -> None:
    """Raises `UserError` unless a glossary can constrain this search."""
    search = request.decode.search
    require(search == "beam", "a glossary", f"search=beam, not search={search}")
    require(not request.sampling, "a glossary", "beam search, not sampling; pass --beam")


def _override_decode_settings(
    settings: Settings, overrides: dict[str, Any], n_best: int, is_sampling: bool
) -> DecodeSettings:
    """Returns the run's `decode` settings with `overrides`, and the defaults that those imply."""
    saved = settings.decode
    default_search = "beam" if is_sampling or "beam" in overrides else saved.search
    search = overrides.get("search", default_search)
    implied = {"search": search, "beam": 1}
    if search == "beam" and not is_sampling:
        implied["beam"] = max(saved.beam, n_best)
    if search == "exact" and saved.search != "exact":
        implied["length_penalty"] = 0.0  # The saved penalty was tuned for another search.
    changes = {f"decode.{name}": value for name, value in (implied | overrides).items()}
    decode = config.override_settings(settings, changes).decode
    _validate_search_options(overrides, search)
    return decode


def _validate_search_options(overrides: Mapping[str, Any], search: str) -> None:
    """Raises `UserError` if an override belongs to another search algorithm."""
    required_searches = {name: owner for owner, names in SEARCH_OPTIONS.items() for name in names}
    invalid_names = [name for name in overrides if required_searches.get(name, search) != search]
    if invalid_names:
        name = invalid_names[0]
        raise UserError(f"{name} is for search={required_searches[name]}, not search={search}")


def _validate_n_best(n_best: int, decode: DecodeSettings) -> None:
    if decode.search == "beam":
        max_n_best = decode.beam
        limit_description = f"beam={decode.beam}"
    elif decode.search == "mbr":
        max_n_best = decode.samples
        limit_description = f"samples={decode.samples}"
    else:
        max_n_best = MAX_BEAM_SIZE
        limit_description = f"{MAX_BEAM_SIZE:,}"
    if not 1 <= n_best <= max_n_best:
        raise UserError(f"n_best must be from 1 to {limit_description}, not {n_best}")
