"""Times warm beam search with a random T5, from text to text, at a fixed output length.

Both engines load the same checkpoint, which needs no download. A variant is the number of sentences
in one call. Transformers decodes them as one batch, and this library chooses its own batches.
"""

import argparse
import functools
import json
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import t5_search, workloads
from benchmarks.interleaving import serve_timings
from benchmarks.jax_process import add_override_flags, configure_worker
from benchmarks.workloads import TransformerShape

T5_SMALL = TransformerShape(vocabulary_size=32_128, dropout=0.0)
SPECIAL_TOKENS = ("<pad>", "</s>", "<unk>")
RELATIVE_BUCKET_COUNT = 32
REPORTED_OUTPUT_COUNT = 32


class Engine(NamedTuple):
    translate: Callable[[list[str]], list[str]]
    device_name: str
    release_memory: Callable[[], None] = lambda: None


def list_words(shape: TransformerShape) -> list[str]:
    return [f"w{index}" for index in range(shape.vocabulary_size - len(SPECIAL_TOKENS))]


def create_weights(shape: TransformerShape) -> dict[str, np.ndarray]:
    """Returns random tensors, by their names in Transformers."""
    hidden_size = shape.hidden_size
    rng = np.random.default_rng(0)
    weights = {}

    def add_matrix(name: str, output_size: int, input_size: int, gain: float = 1.0) -> None:
        values = rng.standard_normal((output_size, input_size), np.float32)
        weights[f"{name}.weight"] = gain * input_size**-0.5 * values

    def add_norm(name: str) -> None:
        weights[f"{name}.weight"] = np.ones(hidden_size, np.float32)

    add_matrix("shared", shape.vocabulary_size, hidden_size)
    # T5 does not scale its attention logits, so the queries start smaller.
    gains = {"q": (hidden_size / shape.head_count) ** -0.5, "k": 1.0, "v": 1.0, "o": 1.0}
    attention_names = {
        "encoder": ["SelfAttention"],
        "decoder": ["SelfAttention", "EncDecAttention"],
    }
    for stack, names in attention_names.items():
        add_norm(f"{stack}.final_layer_norm")
        bias_name = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"
        add_matrix(bias_name, RELATIVE_BUCKET_COUNT, shape.head_count)
        for block_index in range(shape.layer_count):
            prefix = f"{stack}.block.{block_index}.layer"
            for index, name in enumerate(names):
                add_norm(f"{prefix}.{index}.layer_norm")
                for matrix, gain in gains.items():
                    add_matrix(f"{prefix}.{index}.{name}.{matrix}", hidden_size, hidden_size, gain)
            prefix += f".{len(names)}"
            add_norm(f"{prefix}.layer_norm")
            add_matrix(f"{prefix}.DenseReluDense.wi", shape.feed_forward_size, hidden_size)
            add_matrix(f"{prefix}.DenseReluDense.wo", hidden_size, shape.feed_forward_size)
    # This gives logits of unit variance. Larger embeddings would make each token predict itself.
    weights["decoder.final_layer_norm.weight"] *= hidden_size**0.5
    return weights


def write_checkpoint(shape: TransformerShape, directory: Path) -> None:
    """Writes a T5 in Transformers' format, whose tokenizer has one token for each word."""
    import safetensors.numpy
    import tokenizers

    weights_file = directory / "model.safetensors"
    safetensors.numpy.save_file(create_weights(shape), weights_file, {"format": "pt"})
    config = {
        "model_type": "t5",
        "vocab_size": shape.vocabulary_size,
        "d_model": shape.hidden_size,
        "d_kv": shape.hidden_size // shape.head_count,
        "d_ff": shape.feed_forward_size,
        "num_layers": shape.layer_count,
        "num_heads": shape.head_count,
        "relative_attention_num_buckets": RELATIVE_BUCKET_COUNT,
        "decoder_start_token_id": 0,
        "pad_token_id": 0,
        "eos_token_id": 1,
    }
    (directory / "config.json").write_text(json.dumps(config))

    pieces = [*SPECIAL_TOKENS, *(f"▁{word}" for word in list_words(shape))]
    unigram = tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], unk_id=2)
    tokenizers.Tokenizer(unigram).save(str(directory / "tokenizer.json"))
    tokenizer_config = {"tokenizer_class": "T5Tokenizer", "extra_ids": 0}
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))


def load_seq2seq_jax(checkpoint: str, arguments: argparse.Namespace) -> Engine:
    import jax

    from seq2seq_jax.pretrained.importer import load_pretrained_run

    configure_worker(arguments)
    overrides = {
        "train.precision": arguments.precision,
        "decode.beam": arguments.beam,
        "decode.min_length": arguments.output_length,
        "decode.max_length": arguments.output_length,
        **dict(arguments.set),
    }
    run = load_pretrained_run(checkpoint, overrides)
    run.variables = jax.device_put(run.variables)
    logging.disable(logging.WARNING)  # Each call warns that its outputs reached the length limit.
    return Engine(run.predict, jax.devices()[0].device_kind)


def load_transformers(checkpoint: str, arguments: argparse.Namespace) -> Engine:
    import torch
    import transformers

    from benchmarks.torch_train_step import configure_device, get_device_name

    configure_device()
    transformers.utils.logging.disable_progress_bar()
    translate = functools.partial(
        t5_search.load_transformers(checkpoint, arguments.precision),
        beam_size=arguments.beam,
        batch_size=max(arguments.sentence_counts),
        min_length=arguments.output_length,
        max_length=arguments.output_length,
    )
    return Engine(translate, get_device_name(), torch.cuda.empty_cache)


ENGINES = {"seq2seq_jax": load_seq2seq_jax, "Transformers": load_transformers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--beam", type=int, default=4)
    parser.add_argument("--source_length", type=int, default=32, help="with the EOS")
    parser.add_argument("--output_length", type=int, default=32)
    parser.add_argument("--sentence_counts", type=int, nargs="+", default=[256, 1_024, 2_048])
    workloads.add_assignment_flag(parser, "--size", "a field of TransformerShape")
    add_override_flags(parser)
    arguments = parser.parse_args()
    if arguments.engine != "seq2seq_jax" and (arguments.set or arguments.constant):
        parser.error("--set and --constant require the engine seq2seq_jax")

    shape = workloads.resize_shape(T5_SMALL, arguments.size)
    word_shape = (max(arguments.sentence_counts), arguments.source_length - 1)
    words = np.random.default_rng(1).choice(list_words(shape), word_shape)
    lines = [" ".join(row) for row in words]
    with tempfile.TemporaryDirectory() as checkpoint:
        write_checkpoint(shape, Path(checkpoint))
        translate, device_name, release_memory = ENGINES[arguments.engine](checkpoint, arguments)

        def translate_lines(count: int) -> int:
            return len(translate(lines[:count]))

        for count in arguments.sentence_counts:  # Compiles each shape.
            outputs = translate(lines[:count])
        release_memory()  # Other workers share the device.
        report = {
            "device": device_name,
            "mean_output_length": np.mean([len(output.split()) for output in outputs]),
            "outputs": outputs[:REPORTED_OUTPUT_COUNT],
        }
        variants = {
            str(count): functools.partial(translate_lines, count)
            for count in arguments.sentence_counts
        }
        serve_timings(variants, report)


if __name__ == "__main__":
    main()
