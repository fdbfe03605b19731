"""Times warm decoding with t5-small in this library, CTranslate2 or Transformers.

The peers run in their own environment, so each engine imports its library only when it is loaded.
"""

import gzip
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.peers import T5_NAME

type TranslateFn = Callable[[list[str], int], list[str]]

MAX_LENGTH = 64
PEER_WARMUP_SIZE = 8


def get_peer_batch_size(beam_size: int) -> int:
    return max(128 // beam_size, 32)


def load_seq2seq_jax() -> TranslateFn:
    import seq2seq_jax

    if not Path("run").exists():
        seq2seq_jax.import_run(T5_NAME, "run")
    run = seq2seq_jax.load("run")
    return lambda lines, beam_size: run.predict(lines, beam=beam_size, max_length=MAX_LENGTH)


def load_ctranslate2() -> TranslateFn:
    import ctranslate2
    import transformers

    if not Path("converted").exists():
        ctranslate2.converters.TransformersConverter(T5_NAME).convert("converted")
    translator = ctranslate2.Translator(
        "converted",
        device="auto",
        compute_type="float32",
        # One batch on each core is faster than all cores on one batch.
        inter_threads=os.process_cpu_count(),
        intra_threads=1,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5_NAME)

    def translate(lines: list[str], beam_size: int) -> list[str]:
        results = translator.translate_batch(
            [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(lines).input_ids],
            beam_size=beam_size,
            max_batch_size=get_peer_batch_size(beam_size),
            max_decoding_length=MAX_LENGTH,
        )
        return [
            tokenizer.decode(tokenizer.convert_tokens_to_ids(result.hypotheses[0]))
            for result in results
        ]

    return translate


def load_transformers(
    checkpoint: str = T5_NAME, dtype: str = "float32"
) -> Callable[..., list[str]]:
    """Returns a `TranslateFn` that also accepts a batch size and the output's length limits."""
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(checkpoint, dtype=dtype)
    model.eval().to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)

    @torch.inference_mode()
    def translate(
        lines: list[str],
        beam_size: int,
        batch_size: int | None = None,
        min_length: int | None = None,
        max_length: int = MAX_LENGTH,
    ) -> list[str]:
        # Transformers does not sort by length itself, and padding would slow it down.
        lengths = dict(zip(lines, map(len, tokenizer(lines).input_ids), strict=True))
        sorted_lines = sorted(lines, key=lengths.__getitem__)
        batch_size = batch_size or get_peer_batch_size(beam_size)
        outputs_by_line: dict[str, str] = {}
        for start in range(0, len(lines), batch_size):
            batch = sorted_lines[start : start + batch_size]
            inputs = tokenizer(batch, padding=True, return_tensors="pt").to(device)
            ids = model.generate(
                **inputs, num_beams=beam_size, min_new_tokens=min_length, max_new_tokens=max_length
            )
            outputs = tokenizer.batch_decode(ids.tolist(), skip_special_tokens=True)
            outputs_by_line.update(zip(batch, outputs, strict=True))
        return [outputs_by_line[line] for line in lines]

    return translate


ENGINES: dict[str, Callable[[], TranslateFn]] = {
    "seq2seq_jax": load_seq2seq_jax,
    "CTranslate2": load_ctranslate2,
    "Transformers": load_transformers,
}


def main(engine: str, input_file: str, beam_size: str) -> None:
    """Prints the seconds and the outputs of translating the gzipped `input_file`, as JSON."""
    sentences = gzip.decompress(Path(input_file).read_bytes()).decode().splitlines()
    lines = [f"translate English to German: {sentence}" for sentence in sentences]
    translate = ENGINES[engine]()
    # JAX compiles each shape, so its warmup needs all the lines.
    warmup_lines = lines if engine == "seq2seq_jax" else lines[:PEER_WARMUP_SIZE]
    translate(warmup_lines, int(beam_size))
    start_time = time.perf_counter()
    outputs = translate(lines, int(beam_size))
    print(json.dumps({"seconds": time.perf_counter() - start_time, "outputs": outputs}))


if __name__ == "__main__":
    main(*sys.argv[1:])
