"""Checks that real checkpoints give the same outputs here as in Transformers.

Both sides use the checkpoint's own generation config. Only the length limit is set.

    python scripts/agreement.py PYTHON

PYTHON is the interpreter of an environment with torch, transformers and soundfile.
"""

import json
import subprocess
import sys
import tempfile

import seq2seq_jax
from seq2seq_jax.data.downloads import fetch

INPUT_COUNT = 24
MAX_NEW_TOKENS = 40
TRANSFORMERS_SCRIPT = f"""
import json, sys, soundfile, transformers

name, sources = json.load(sys.stdin)
if "whisper" in name:
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    waveforms = [soundfile.read(path)[0] for path in sources]
    inputs = processor(waveforms, sampling_rate=16_000, return_tensors="pt")
else:
    processor = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    inputs = processor(sources, padding=True, return_tensors="pt")
token_ids = model.generate(**inputs, max_new_tokens={MAX_NEW_TOKENS})
texts = processor.batch_decode(token_ids, skip_special_tokens=True)
print(json.dumps([text.strip() for text in texts]))
"""


def load_sources() -> dict[str, list[str]]:
    """Returns the inputs for each checkpoint, from the test sets of Multi30k and AN4."""
    english_file = fetch("multi30k/raw/test_2016_flickr.en.gz")
    german_file = fetch("multi30k/raw/test_2016_flickr.de.gz")
    pairs = seq2seq_jax.read_pairs((english_file, german_file))
    sentences = [source for source, _ in pairs[:INPUT_COUNT]]
    file_ids = fetch("an4/etc/an4_test.fileids").read_text("ascii").split()
    sampled_ids = file_ids[::5][:INPUT_COUNT]  # The list is sorted by speaker.
    return {
        "google-t5/t5-small": [f"translate English to German: {text}" for text in sentences],
        "google/flan-t5-small": [f"Ask a question about this: {text}" for text in sentences],
        "facebook/bart-base": [text.replace(" a ", " <mask> ", 1) for text in sentences],
        "openai/whisper-tiny": [str(fetch(f"an4/wav/{file_id}.wav")) for file_id in sampled_ids],
    }


def predict_with_import(name: str, sources: list[str]) -> list[str]:
    with tempfile.TemporaryDirectory() as workdir:
        run = seq2seq_jax.import_run(name, workdir)
        # Transformers counts a forced <s> as a new token, and its decoding skips <unk>.
        max_length = MAX_NEW_TOKENS - run.text_decoder.make_request().forced_length
        outputs = run.predict(
            sources,
            max_length=max_length,
            unknown="allow",
            split_sentences=False,
            keep_markup=False,
        )
    return [output.replace("<unk>", "").strip() for output in outputs]


def predict_with_transformers(python: str, name: str, sources: list[str]) -> list[str]:
    request = json.dumps([name, sources]).encode()
    return list(
        json.loads(subprocess.check_output([python, "-c", TRANSFORMERS_SCRIPT], input=request))
    )


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    mismatch_count = 0
    for name, sources in load_sources().items():
        outputs = predict_with_import(name, sources)
        expected_outputs = predict_with_transformers(sys.argv[1], name, sources)
        mismatches = [
            (output, expected)
            for output, expected in zip(outputs, expected_outputs, strict=True)
            if output != expected
        ]
        match_count = len(sources) - len(mismatches)
        print(f"{name}: {match_count} of {len(sources)} identical, such as {outputs[0]!r}")
        for output, expected in mismatches:
            print(f"  ours {output!r}, Transformers {expected!r}")
        mismatch_count += len(mismatches)
    sys.exit(1 if mismatch_count else 0)


if __name__ == "__main__":
    main()
