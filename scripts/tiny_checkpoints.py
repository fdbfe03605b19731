"""Saves a tiny random Transformers checkpoint of each family, with its logits and outputs.

    pip install torch transformers sentencepiece protobuf
    python scripts/tiny_checkpoints.py

The tests read the archive that this writes, so they need no PyTorch.
"""

import contextlib
import io
import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import sentencepiece
import tokenizers
import torch
import transformers as hf

ARCHIVE_STEM = Path(__file__).resolve().parents[1] / "tests/pretrained/checkpoints"
SOURCES = ["the cat sat on the mat, and the dog sat on the log", "a cat", "no dog, no mat"]
TARGETS = ["the log", "a mat and a cat and a dog on the log", "so"]
WAVEFORM_LENGTHS = (16_000, 3_333, 9_000)
MAX_OUTPUT_LENGTH = 10
NORMALIZATION_RULE_FILE = Path("rule.tsv")
T5_CONFIG: dict[str, Any] = {
    "d_model": 8,
    "d_kv": 3,
    "d_ff": 12,
    "num_layers": 3,
    "num_decoder_layers": 2,
    "num_heads": 2,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 12,
    "decoder_start_token_id": 0,
}
BART_CONFIG: dict[str, Any] = {
    "d_model": 8,
    "encoder_layers": 2,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 12,
    "decoder_layers": 2,
    "decoder_attention_heads": 2,
    "decoder_ffn_dim": 12,
}
WHISPER_SPECIAL_TOKENS = [
    "<|endoftext|>",
    "<|startoftranscript|>",
    "<|en|>",
    "<|de|>",
    "<|translate|>",
    "<|transcribe|>",
    "<|notimestamps|>",
]
# The number of decoder inputs before the first generated token. The default is 1.
PROMPT_LENGTHS = {"whisper": 4, "bart": 2}


class TinyModel(NamedTuple):
    model: Any
    tokenizer: Any


class ModelInputs(NamedTuple):
    """A padded batch, and its source texts if it has any."""

    encoder_inputs: Any
    decoder_ids: torch.Tensor
    sources: list[str]


def train_sentencepiece(texts: list[str], model_path: Path) -> list[str]:
    """Saves a SentencePiece model, and returns its pieces."""
    # This maps A to a. The default normalization rules take 240 kB.
    NORMALIZATION_RULE_FILE.write_text("41\t61\n")
    buffer = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=buffer,
        vocab_size=22,
        minloglevel=2,
        normalization_rule_tsv=str(NORMALIZATION_RULE_FILE),
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
    )
    NORMALIZATION_RULE_FILE.unlink()
    model_path.write_bytes(buffer.getvalue())
    processor = sentencepiece.SentencePieceProcessor(model_proto=buffer.getvalue())
    return [processor.id_to_piece(piece_id) for piece_id in range(len(processor))]


def train_byte_level_bpe(special_tokens: list[str]) -> dict[str, Any]:
    """Returns the `vocab` and `merges` arguments of a tokenizer class."""
    # Transformers installs tokenizers 0.23, which has this class.
    trainer = tokenizers.ByteLevelBPETokenizer()  # type: ignore[attr-defined]
    trainer.train_from_iterator(
        SOURCES + TARGETS, vocab_size=275, special_tokens=special_tokens, show_progress=False
    )
    model = json.loads(trainer.to_str())["model"]
    return {"vocab": model["vocab"], "merges": [tuple(merge) for merge in model["merges"]]}


def create_t5(directory: Path) -> TinyModel:
    """Creates the variant that `directory` is named after, with the files that it is published in.

    T5 and FLAN-T5 have a tokenizer.json, mT5 has a spiece.model, and ByT5 has neither.
    """
    name = directory.name
    train_sentencepiece(SOURCES + TARGETS, directory / "spiece.model")
    tokenizer: Any = hf.T5Tokenizer.from_pretrained(directory, extra_ids=0)
    if name == "byt5":
        tokenizer = hf.ByT5Tokenizer(extra_ids=0)
    if name != "mt5":
        (directory / "spiece.model").unlink()
        tokenizer.save_pretrained(directory)

    config_fields = T5_CONFIG | {"vocab_size": len(tokenizer) + 2}
    is_version_1_1 = name != "t5"
    if is_version_1_1:
        config_fields |= {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    config_class = hf.MT5Config if name == "mt5" else hf.T5Config
    model = hf.AutoModelForSeq2SeqLM.from_config(config_class(**config_fields))
    if is_version_1_1:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    return TinyModel(model, tokenizer)


def create_bart(directory: Path) -> TinyModel:
    special_tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    tokenizer = hf.BartTokenizer(**train_byte_level_bpe(special_tokens))
    tokenizer.save_pretrained(directory)
    config = hf.BartConfig(vocab_size=len(tokenizer), max_position_embeddings=40, **BART_CONFIG)
    model = hf.BartForConditionalGeneration(config)
    model.generation_config.update(forced_bos_token_id=0, no_repeat_ngram_size=2, min_length=5)
    return TinyModel(model, tokenizer)


def create_marian(directory: Path) -> TinyModel:
    source_path = directory / "source.spm"
    target_path = directory / "target.spm"
    vocabulary_path = directory / "vocab.json"
    pieces = {
        *train_sentencepiece(SOURCES, source_path),
        *train_sentencepiece(TARGETS + SOURCES, target_path),
    }
    tokens = ["</s>", "<unk>", ">>fra<<", *sorted(pieces - {"</s>", "<unk>", "<pad>"}), "<pad>"]
    vocabulary_path.write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    pad_id = tokens.index("<pad>")
    config = hf.MarianConfig(
        vocab_size=len(tokens),
        scale_embedding=True,
        activation_function="swish",
        pad_token_id=pad_id,
        decoder_start_token_id=pad_id,
        **BART_CONFIG,
    )
    tokenizer = hf.MarianTokenizer(str(source_path), str(target_path), str(vocabulary_path))
    return TinyModel(hf.MarianMTModel(config), tokenizer)


def create_whisper(directory: Path) -> TinyModel:
    tokenizer = hf.WhisperTokenizer(**train_byte_level_bpe([]), add_prefix_space=False)
    tokenizer.add_special_tokens({"additional_special_tokens": WHISPER_SPECIAL_TOKENS})
    tokenizer.save_pretrained(directory)
    end_id, *prompt_ids = tokenizer.convert_tokens_to_ids(WHISPER_SPECIAL_TOKENS)
    start_id, english_id, german_id, translate_id, transcribe_id, no_timestamps_id = prompt_ids
    token_fields: dict[str, Any] = {
        "pad_token_id": end_id,
        "bos_token_id": end_id,
        "eos_token_id": end_id,
        "decoder_start_token_id": start_id,
        "begin_suppress_tokens": [end_id],
    }
    config = hf.WhisperConfig(
        vocab_size=len(tokenizer),
        num_mel_bins=10,
        max_source_positions=50,
        max_target_positions=40,
        **token_fields,
        **BART_CONFIG,
    )
    model = hf.WhisperForConditionalGeneration(config)
    model.generation_config = hf.GenerationConfig(
        is_multilingual=True,
        lang_to_id={"<|en|>": english_id, "<|de|>": german_id},
        task_to_id={"translate": translate_id, "transcribe": transcribe_id},
        no_timestamps_token_id=no_timestamps_id,
        forced_decoder_ids=[[1, None], [2, transcribe_id]],
        suppress_tokens=[*prompt_ids, 7, 8],
        **token_fields,
    )
    return TinyModel(model, tokenizer)


MODEL_FACTORIES: dict[str, Callable[[Path], TinyModel]] = {
    "t5": create_t5,
    "flan": create_t5,
    "mt5": create_t5,
    "byt5": create_t5,
    "bart": create_bart,
    "marian": create_marian,
    "whisper": create_whisper,
}


def prepare_text_inputs(model: Any, tokenizer: Any, name: str) -> ModelInputs:
    sources = [f">>fra<< {SOURCES[0]}", *SOURCES[1:]] if name == "marian" else SOURCES
    labels = tokenizer(text_target=TARGETS, padding=True, return_tensors="pt").input_ids
    decoder_ids = torch.nn.functional.pad(labels, (1, 0), value=model.config.decoder_start_token_id)
    return ModelInputs(tokenizer(sources, padding=True, return_tensors="pt"), decoder_ids, sources)


def prepare_audio_inputs(model: Any, tokenizer: Any, directory: Path) -> ModelInputs:
    """Returns a batch of noisy chirps, whose waveforms it saves in `directory`."""
    rng = np.random.RandomState(0)
    waveforms = [
        np.sin(np.arange(length) ** 1.5 / length) / 4 + rng.randn(length) / 1_000
        for length in WAVEFORM_LENGTHS
    ]
    np.savez(directory / "sounds.npz", *(waveform.astype("float32") for waveform in waveforms))
    extractor = hf.WhisperFeatureExtractor(feature_size=10, chunk_length=1)
    encoder_inputs = extractor(waveforms, sampling_rate=16_000, return_tensors="pt")

    config = model.generation_config
    language_ids = model.detect_language(encoder_inputs.input_features)
    rows = []
    for language_id, target in zip(language_ids, TARGETS, strict=True):
        prompt_ids = [
            config.decoder_start_token_id,
            language_id,
            config.task_to_id["transcribe"],
            config.no_timestamps_token_id,
        ]
        text_ids = tokenizer(f" {target}", add_special_tokens=False).input_ids
        rows.append(torch.tensor([*prompt_ids, *text_ids, config.eos_token_id]))
    decoder_ids = torch.nn.utils.rnn.pad_sequence(
        rows, batch_first=True, padding_value=config.eos_token_id
    )
    return ModelInputs(encoder_inputs, decoder_ids, sources=[])


@torch.no_grad()
def write_checkpoint(name: str) -> None:
    """Writes the directory `name`, with a checkpoint and its expected.npz."""
    torch.manual_seed(0)
    directory = Path(name)
    directory.mkdir()
    model, tokenizer = MODEL_FACTORIES[name](directory)
    # Biases and norms start as zeros and ones, which would hide a weight with the wrong name.
    for weight_name, weight in model.state_dict().items():
        is_sinusoidal = name == "marian" and "positions" in weight_name
        if not is_sinusoidal:
            weight.normal_(mean=1.0 if "norm.weight" in weight_name else 0.0, std=0.35)
    model.eval().save_pretrained(directory)

    if name == "whisper":
        inputs = prepare_audio_inputs(model, tokenizer, directory)
    else:
        inputs = prepare_text_inputs(model, tokenizer, name)
    logits = model(**inputs.encoder_inputs, decoder_input_ids=inputs.decoder_ids[:, :-1]).logits
    # BART's forced <s> counts as a new token.
    max_new_tokens = MAX_OUTPUT_LENGTH + 1 if name == "bart" else MAX_OUTPUT_LENGTH
    output_ids = model.generate(**inputs.encoder_inputs, max_new_tokens=max_new_tokens)

    def convert_to_tokens(token_ids: list[int]) -> list[str]:
        return [token or "" for token in tokenizer.convert_ids_to_tokens(token_ids)]

    np.savez(
        directory / "expected.npz",
        sources=inputs.sources,
        targets=TARGETS,
        logits=logits[:, PROMPT_LENGTHS.get(name, 1) - 1 :],
        features=inputs.encoder_inputs.get("input_features", []),
        tokens=convert_to_tokens(list(range(len(tokenizer)))),
        outputs=[convert_to_tokens(row) for row in output_ids.tolist()],
    )


def main() -> None:
    # Some files record their paths, which must therefore be relative.
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        contextlib.chdir(temporary_directory),
    ):
        for name in MODEL_FACTORIES:
            write_checkpoint(name)
        shutil.make_archive(str(ARCHIVE_STEM), "zip", temporary_directory)


if __name__ == "__main__":
    main()
