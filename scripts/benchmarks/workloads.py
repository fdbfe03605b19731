"""The shapes, batches and parameters that both sides of a comparison share. It needs only NumPy."""

import argparse
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# These equal the library's, which the peers cannot import.
PAD_ID = 0
UNKNOWN_ID = 1
BOS_ID = 2
EOS_ID = 3
SPECIAL_TOKEN_COUNT = 4
STEP_COUNT = 8

LABEL_SMOOTHING = 0.1  # Only the Transformer has it.
LEARNING_RATES = {"lstm": 1e-3, "t5": 1e-5, "transformer": 1e-4}


@dataclasses.dataclass(frozen=True)
class LSTMShape:
    batch_size: int
    length: int
    embedding_size: int
    hidden_size: int
    vocabulary_size: int


@dataclasses.dataclass(frozen=True)
class TransformerShape:
    """A pre-norm Transformer with one shared embedding. The defaults are Transformer base."""

    layer_count: int = 6
    hidden_size: int = 512
    head_count: int = 8
    feed_forward_size: int = 2_048
    vocabulary_size: int = 32_000
    dropout: float = 0.1

    def build_settings(self) -> dict[str, object]:
        """Returns the overrides that give `translate:base` this shape."""
        return {
            "model.encoder_layers": self.layer_count,
            "model.decoder_layers": self.layer_count,
            "model.embedding": self.hidden_size,
            "model.hidden": self.hidden_size,
            "model.heads": self.head_count,
            "model.feed_forward": self.feed_forward_size,
            "model.dropout": self.dropout,
            "data.target_vocabulary": self.vocabulary_size,
        }


@dataclasses.dataclass(frozen=True)
class TransformerStepShape(TransformerShape):
    batch_size: int = 256
    length: int = 64


class Batches(NamedTuple):
    """Token ids, shaped (step, row, position)."""

    source: np.ndarray
    target: np.ndarray


LSTM_SHAPES = {
    "tiny": LSTMShape(32, 21, 8, 64, 14),
    "g2p": LSTMShape(128, 12, 128, 256, 80),
    "nmt": LSTMShape(64, 18, 256, 512, 8_000),
    "large": LSTMShape(256, 32, 512, 1_024, 32_000),
}


def parse_assignment(text: str) -> tuple[str, str]:
    """Splits the value of a `KEY=VALUE` flag."""
    key, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not {text!r}")
    return key, value


def add_assignment_flag(parser: argparse.ArgumentParser, name: str, help_text: str) -> None:
    """Adds a repeatable `KEY=VALUE` flag, whose value is a list of pairs."""
    parser.add_argument(
        name,
        type=parse_assignment,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help=help_text,
    )


def resize_shape[Shape: LSTMShape | TransformerShape](
    shape: Shape, sizes: Sequence[tuple[str, str]]
) -> Shape:
    """Returns `shape` with the fields that `--size` flags assign."""
    fields = dataclasses.asdict(shape)
    for name, value in sizes:
        if name not in fields:
            raise SystemExit(f"--size={name} is not one of {', '.join(fields)}")
        fields[name] = type(fields[name])(value)
    return dataclasses.replace(shape, **fields)


def create_step_parser(description: str | None) -> argparse.ArgumentParser:
    """Returns a parser with the arguments that both sides of a train step accept."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("workload", choices=[*LSTM_SHAPES, "transformer", "t5"])
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    add_assignment_flag(parser, "--size", "a field of LSTMShape or TransformerStepShape")
    return parser


def create_lstm_batches(shape: LSTMShape) -> Batches:
    """Returns random sources without padding, and their reversals."""
    source = _draw_tokens(shape.vocabulary_size, (STEP_COUNT, shape.batch_size, shape.length))
    return Batches(source, source[..., ::-1].copy())


def create_transformer_batches(shape: TransformerStepShape) -> Batches:
    """Returns random rows, of which up to the last eighth is padding."""
    row_shape = (2, STEP_COUNT, shape.batch_size)
    lengths = np.random.RandomState(1).randint(shape.length * 7 // 8, shape.length + 1, row_shape)
    tokens = _draw_tokens(shape.vocabulary_size, (*row_shape, shape.length))
    return Batches(*np.where(np.arange(shape.length) < lengths[..., None], tokens, PAD_ID))


def create_t5_batches() -> Batches:
    """Returns batches of 4 rows, with 256 source and 32 target tokens."""
    tokens = _draw_tokens(9_999, (STEP_COUNT, 4, 256 + 32))
    return Batches(tokens[..., :256], tokens[..., 256:])


def create_lstm_params(shape: LSTMShape) -> dict[str, np.ndarray]:
    """Returns random parameters of the attention LSTM, by their Flax paths."""
    embedding_size = shape.embedding_size
    hidden_size = shape.hidden_size
    shapes: dict[str, tuple[int, ...]] = {
        "frontend/embedding/embedding": (shape.vocabulary_size, embedding_size),
        "head/embedding/embedding": (shape.vocabulary_size, embedding_size),
        "decoder/attention/key/kernel": (hidden_size, hidden_size),
        "decoder/feed/kernel": (hidden_size, 4 * hidden_size),
        "decoder/combine/kernel": (2 * hidden_size, hidden_size),
        "decoder/combine/bias": (hidden_size,),
        "head/output/kernel": (hidden_size, shape.vocabulary_size),
        "head/output/bias": (shape.vocabulary_size,),
    }
    cell_sizes = {
        "encoder/forward_0": hidden_size // 2,
        "encoder/backward_0": hidden_size // 2,
        "decoder/cells_0": hidden_size,
    }
    for path, cell_size in cell_sizes.items():
        shapes[f"{path}/input/kernel"] = (embedding_size, 4 * cell_size)
        shapes[f"{path}/input/bias"] = (4 * cell_size,)
        shapes[f"{path}/recurrent/kernel"] = (cell_size, 4 * cell_size)

    rng = np.random.default_rng(0)
    params = {}
    for path, param_shape in shapes.items():
        scale = 1.0 if path.endswith("embedding") else param_shape[0] ** -0.5
        params[path] = scale * rng.standard_normal(param_shape, np.float32)
    return params


def _draw_tokens(vocabulary_size: int, shape: tuple[int, ...]) -> np.ndarray:
    return np.random.RandomState(0).randint(SPECIAL_TOKEN_COUNT, vocabulary_size, shape, np.int32)
