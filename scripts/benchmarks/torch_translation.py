"""The peer of `time_to_bleu.py`: a plain PyTorch loop over padded, length-bucketed batches."""

import argparse
import io
import itertools
import os
from collections.abc import Iterator, Sequence

import numpy as np
import sacrebleu
import sentencepiece
import torch
from torch import Tensor

from benchmarks.time_to_bleu import BleuCurve, Pairs
from benchmarks.torch_train_step import configure_device, create_train_step, get_device_name
from benchmarks.torch_transformer import Transformer
from benchmarks.workloads import BOS_ID, EOS_ID, PAD_ID, UNKNOWN_ID, TransformerShape

type TokenIds = list[int]

MAX_TRAIN_LENGTH = 128  # As in translate:base.
DECODE_BATCH_SIZE = 1_024
LOGGED_STEPS = (100, 200)


def train_tokenizer(pairs: Pairs, vocabulary_size: int) -> sentencepiece.SentencePieceProcessor:
    """Returns a joint BPE model that does not normalize, as this library's is."""
    model_file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=itertools.chain.from_iterable(pairs),
        model_writer=model_file,
        model_type="bpe",
        vocab_size=vocabulary_size,
        character_coverage=1.0,
        normalization_rule_name="identity",
        pad_id=PAD_ID,
        unk_id=UNKNOWN_ID,
        bos_id=BOS_ID,
        eos_id=EOS_ID,
        num_threads=os.process_cpu_count(),
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model_file.getvalue(), add_eos=True)


def pad_rows(rows: Sequence[TokenIds], device: str) -> Tensor:
    padded = np.full((len(rows), max(map(len, rows))), PAD_ID, np.int64)
    for index, row in enumerate(rows):
        padded[index, : len(row)] = row
    return torch.from_numpy(padded).to(device)


def create_batches(
    sources: list[TokenIds], targets: list[TokenIds], batch_tokens: int, device: str
) -> list[tuple[Tensor, Tensor]]:
    """Returns batches of similar lengths, with at most `batch_tokens` positions on each side."""
    lengths = np.maximum([len(row) for row in sources], [len(row) for row in targets])
    indices = np.random.default_rng(0).permutation(np.flatnonzero(lengths <= MAX_TRAIN_LENGTH))
    groups: list[list[int]] = [[]]
    for index in indices[np.argsort(lengths[indices], kind="stable")].tolist():
        if groups[-1] and (len(groups[-1]) + 1) * lengths[index] > batch_tokens:
            groups.append([])
        groups[-1].append(index)
    return [
        (
            pad_rows([sources[index] for index in group], device),
            pad_rows([targets[index] for index in group], device),
        )
        for group in groups
    ]


def iterate_epochs[Batch](batches: Sequence[Batch]) -> Iterator[Batch]:
    """Yields `batches` indefinitely, in a new order in each epoch."""
    rng = np.random.default_rng(0)
    while True:
        yield from (batches[index] for index in rng.permutation(len(batches)).tolist())


def train_model(
    arguments: argparse.Namespace,
    shape: TransformerShape,
    train: Pairs,
    dev: Pairs,
    curve: BleuCurve,
) -> None:
    """Trains until `curve` ends the process. `time_to_bleu.py` defines the `arguments`."""
    device = configure_device()
    # cuDNN's attention builds a plan for each new shape, and nearly every batch has its own.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.manual_seed(0)
    curve.print_event(device=get_device_name())

    tokenizer = train_tokenizer(train, shape.vocabulary_size)
    sources, targets = (tokenizer.encode(list(texts)) for texts in zip(*train, strict=True))
    batches = create_batches(sources, targets, arguments.batch_tokens, device)
    dev = sorted(dev, key=lambda pair: len(pair[0]))
    dev_rows = tokenizer.encode([source for source, _ in dev])
    dev_batches = [
        pad_rows(dev_rows[start : start + DECODE_BATCH_SIZE], device)
        for start in range(0, len(dev), DECODE_BATCH_SIZE)
    ]
    bleu = sacrebleu.BLEU(tokenize="none", force=True, references=[[target for _, target in dev]])

    model = Transformer(shape).to(device)
    optimizer = torch.optim.AdamW(
        model.parameters(), arguments.learning_rate, (0.9, 0.98), weight_decay=1e-4, fused=True
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min((step + 1) / arguments.warmup, (arguments.warmup / (step + 1)) ** 0.5),
    )
    train_step = create_train_step(model, optimizer, arguments.precision)

    @torch.no_grad()
    def compute_dev_bleu() -> float:
        model.eval()
        with torch.autocast(device, torch.bfloat16, enabled=arguments.precision == "bfloat16"):
            rows = [row for batch in dev_batches for row in model.decode_greedily(batch).tolist()]
        model.train()
        # SentencePiece decodes the EOS and the padding as empty text.
        return float(bleu.corpus_score(tokenizer.decode(rows), None).score)

    for step, (source, target) in enumerate(iterate_epochs(batches), start=1):
        loss = train_step(source, target)
        schedule.step()
        if step in LOGGED_STEPS:
            curve.print_event(step=step, loss=round(loss.item(), 3))
        if step % arguments.eval_every == 0:
            curve.record_evaluation(step, compute_dev_bleu())
