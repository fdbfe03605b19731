"""Edits the tiny checkpoints, and records what Transformers does with each edited directory.

    pip install torch transformers peft sentencepiece protobuf
    python scripts/tiny_variants.py

It reads the archive of scripts/tiny_checkpoints.py. For each variant, the archive that it writes
has the files that differ from the base checkpoint, and an expected.json.
"""

import contextlib
import filecmp
import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import peft  # type: ignore[import-not-found]
import torch
import transformers as hf

TESTS_DIRECTORY = Path(__file__).resolve().parents[1] / "tests/pretrained"
SOURCES = ["the cat sat on the mat", "a cat", "no dog, no mat", "so", "the log on a dog", "a a a"]
TEXTS = [
    "the cat , a dog",
    "a <extra_id_0> cat<extra_id_1>",
    "the <sep> dog<sep>so [new] cat",
    "a <0xFF> <0x41>",
    "A  cat\xa0é {€",
    ">>fra<< the <mask> dog",
    ">>xyz<< the dog",
]
Edit = Callable[[Path], object]


def update_json(file: str, **changes: Any) -> Edit:
    """Returns an edit that sets fields of a JSON file, and removes those that are None."""

    def edit(directory: Path) -> None:
        path = directory / file
        fields = json.loads(path.read_text()) if path.exists() else {}
        fields = {name: value for name, value in (fields | changes).items() if value is not None}
        path.write_text(json.dumps(fields))

    return edit


def update_generation(**changes: Any) -> Edit:
    defaults = {"max_length": 12, "_from_model_config": None}
    return update_json("generation_config.json", **defaults | changes)


def update_tokenizer(**changes: Any) -> Edit:
    return update_json("tokenizer_config.json", **changes)


def remove_file(file: str) -> Edit:
    return lambda directory: (directory / file).unlink()


def add_tokens(directory: Path) -> None:
    tokenizer = hf.AutoTokenizer.from_pretrained(directory)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<sep>"]})
    tokenizer.add_tokens(["[new]"])
    tokenizer.save_pretrained(directory)


def write_vocabulary_and_merges(directory: Path) -> None:
    model = json.loads((directory / "tokenizer.json").read_text())["model"]
    (directory / "vocab.json").write_text(json.dumps(model["vocab"]))
    merges = "".join(f"{left} {right}\n" for left, right in model["merges"])
    (directory / "merges.txt").write_text(f"#version: 0.2\n{merges}")
    (directory / "tokenizer.json").unlink()


def set_template(opening: list[str], closing: list[str]) -> Edit:
    """Returns an edit that gives the tokenizer a generic class and this post-processor."""

    def edit(directory: Path) -> None:
        token_ids = hf.AutoTokenizer.from_pretrained(directory).get_vocab()
        single = [{"SpecialToken": {"id": token, "type_id": 0}} for token in opening + closing]
        single.insert(len(opening), {"Sequence": {"id": "A", "type_id": 0}})
        special_tokens = {
            token: {"id": token, "ids": [token_ids[token]], "tokens": [token]}
            for token in opening + closing
        }
        template = {"single": single, "pair": single, "special_tokens": special_tokens}
        post_processor = {"type": "TemplateProcessing", **template}
        update_json("tokenizer.json", post_processor=post_processor)(directory)
        update_tokenizer(tokenizer_class="PreTrainedTokenizerFast")(directory)

    return edit


def add_adapter(**options: Any) -> Edit:
    def edit(directory: Path) -> None:
        torch.manual_seed(0)
        model = hf.AutoModelForSeq2SeqLM.from_pretrained(directory)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=3, **options))
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data += 0.3 * torch.randn_like(weight)
        model.save_pretrained(directory)
        (directory / "README.md").unlink()

    return edit


# In the tiny Marian, 0 is </s>. A bias towards it makes hypotheses end at different lengths.
BEAM_FIELDS = {"num_beams": 3, "length_penalty": 1.0, "sequence_bias": [[[0], 2.5]]}
WHISPER_IDS = {"en": 277, "de": 278, "translate": 279, "transcribe": 280, "notimestamps": 281}
NO_FORCED_IDS = update_generation(forced_decoder_ids=None)

# For each kind of result, each variant's base checkpoint and edits.
VARIANTS: dict[str, dict[str, tuple[Any, ...]]] = {
    "tokenizer": {
        "t5": ("t5",),
        "bart": ("bart",),
        "byt5": ("byt5", update_tokenizer(extra_ids=2, extra_special_tokens=None)),
        "marian": ("marian",),
        "sentinels": ("mt5", update_tokenizer(extra_ids=2)),
        "added_tokens_json": (
            "mt5",
            update_tokenizer(extra_ids=0),
            update_json("added_tokens.json", **{"<sep>": 22, "[new]": 23}),
        ),
        "t5_added": ("t5", add_tokens),
        "marian_added": ("marian", add_tokens),
        "clean_up": ("t5", update_tokenizer(clean_up_tokenization_spaces=True)),
        "bpe_clean_up": ("bart", update_tokenizer(clean_up_tokenization_spaces=True)),
        "prefix_space": ("bart", update_tokenizer(add_prefix_space=True)),
        "merges": ("bart", write_vocabulary_and_merges),
        "no_opening": ("bart", set_template([], ["</s>"])),
        "no_closing": ("bart", set_template(["<s>"], [])),
        "t5_framed": ("t5", add_tokens, set_template(["<sep>"], ["<sep>", "</s>"])),
    },
    "generation": {
        "penalty_greedy": ("flan", update_generation(repetition_penalty=1.7)),
        "penalty_beam": (
            "bart",
            update_generation(repetition_penalty=1.3, num_beams=3, length_penalty=1.5),
        ),
        "bans": (
            "marian",
            update_generation(
                bad_words_ids=[[0], [14], [7, 7], [3, 3, 3]],
                sequence_bias=[[[7], 1.0], [[7, 3], 4.0], [[3, 3], 4.0]],
                begin_suppress_tokens=[7],
                renormalize_logits=True,
                num_beams=2,
            ),
        ),
        "end_ids": ("t5", update_generation(eos_token_id=[1, 5], no_repeat_ngram_size=1)),
        "stop_heuristic": ("marian", update_generation(**BEAM_FIELDS)),
        "stop_early": ("marian", update_generation(**BEAM_FIELDS, early_stopping=True)),
        "stop_never": ("marian", update_generation(**BEAM_FIELDS, early_stopping="never")),
        "file_wins": (
            "bart",
            update_json("config.json", forced_bos_token_id=0, num_beams=3),
            update_generation(forced_bos_token_id=None),
        ),
        "no_file": (
            "bart",
            remove_file("generation_config.json"),
            update_json("config.json", forced_bos_token_id=0, max_new_tokens=6),
        ),
    },
    "weights": {
        "activation": (
            "flan",
            update_json("config.json", feed_forward_proj="relu", dense_act_fn="silu"),
        ),
        "lora": ("t5", add_adapter(target_modules=["q", "wo", "lm_head"], use_rslora=True)),
        "lora_patterns": (
            "bart",
            add_adapter(
                target_modules=["v_proj", "fc1"],
                alpha_pattern={"fc1": 7},
                modules_to_save=["final_layer_norm"],
            ),
        ),
    },
    "prompt": {
        "detected": ("whisper",),
        "no_task": ("whisper", NO_FORCED_IDS),
        "forced": (
            "whisper",
            update_generation(
                forced_decoder_ids=[[1, WHISPER_IDS["de"]], [2, WHISPER_IDS["translate"]]]
            ),
        ),
        "forced_in_config": (
            "whisper",
            NO_FORCED_IDS,
            update_json(
                "config.json", forced_decoder_ids=[[1, None], [2, WHISPER_IDS["translate"]]]
            ),
        ),
        "name": ("whisper", update_generation(language="German", task="translate")),
        "list": ("whisper", update_generation(language=["<|en|>"])),
        "language_wins": (
            "whisper",
            update_generation(language="en", forced_decoder_ids=[[1, WHISPER_IDS["de"]]]),
        ),
    },
}


def record_tokenizer(directory: Path) -> dict[str, Any]:
    tokenizer = hf.AutoTokenizer.from_pretrained(directory)
    ids = tokenizer(TEXTS).input_ids
    # The decoded texts leave out the special tokens that have a role, and keep the others.
    omitted_ids = set(tokenizer.convert_tokens_to_ids([*tokenizer.special_tokens_map.values()]))
    omitted_ids |= set(tokenizer("").input_ids)
    decoded = [
        tokenizer.decode([token_id for token_id in row if token_id not in omitted_ids]).strip()
        for row in ids
    ]
    return {"texts": TEXTS, "ids": ids, "decoded": decoded, "size": len(tokenizer)}


def record_generation(directory: Path) -> dict[str, Any]:
    tokenizer = hf.AutoTokenizer.from_pretrained(directory)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(directory)
    config = model.generation_config
    prompt_length = 1 if config.forced_bos_token_id is None else 2
    omitted_ids = (tokenizer.pad_token_id, tokenizer.eos_token_id)
    outputs = []
    scores = []
    for source in SOURCES:
        inputs = tokenizer(source, return_tensors="pt")
        result = model.generate(**inputs, return_dict_in_generate=True, output_scores=True)
        ids = result.sequences[0, prompt_length:].tolist()
        ids = [token_id for token_id in ids if token_id not in omitted_ids]
        tokens = tokenizer.convert_ids_to_tokens(ids)
        outputs.append(
            [token or f"<unused {token_id}>" for token_id, token in zip(ids, tokens, strict=True)]
        )
        scores += result.get("sequences_scores", torch.zeros(0)).tolist()
    return {"sources": SOURCES, "outputs": outputs, "scores": scores}


def record_weights(directory: Path) -> dict[str, Any]:
    """Records the log-probability of a target, without any opening token that is forced."""
    tokenizer = hf.AutoTokenizer.from_pretrained(directory)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(directory)
    forced_count = 0 if model.generation_config.forced_bos_token_id is None else 1
    inputs = tokenizer(SOURCES[0], text_target=SOURCES[2], return_tensors="pt")
    log_probs = model(**inputs).logits[0].log_softmax(-1).gather(1, inputs.labels.T)
    log_prob = log_probs[forced_count:].sum().item()
    return {"source": SOURCES[0], "target": SOURCES[2], "log_prob": log_prob}


def record_prompt(directory: Path) -> dict[str, Any]:
    model = hf.WhisperForConditionalGeneration.from_pretrained(directory)
    features = torch.tensor(np.load(directory / "expected.npz")["features"][:1])
    result = model.generate(features, max_new_tokens=1, return_dict_in_generate=True)
    tokenizer = hf.AutoTokenizer.from_pretrained(directory)
    return {"prompt": tokenizer.convert_ids_to_tokens(result.sequences[0, :-1].tolist())}


RECORDERS = {
    "tokenizer": record_tokenizer,
    "generation": record_generation,
    "weights": record_weights,
    "prompt": record_prompt,
}


@torch.no_grad()
def write_variant(kind: str, directory: Path, base: Path, edits: list[Edit]) -> None:
    """Writes the files that `edits` change in the checkpoint `base`, and an expected.json."""
    shutil.copytree(base, directory)
    for edit in edits:
        edit(directory)
    expected = RECORDERS[kind](directory)
    removed = [file.name for file in base.iterdir() if not (directory / file.name).exists()]
    for file in base.iterdir():
        if file.name not in removed and filecmp.cmp(file, directory / file.name, shallow=False):
            (directory / file.name).unlink()
    expected |= {"base": base.name, "removed": removed}
    (directory / "expected.json").write_text(json.dumps(expected))


def main() -> None:
    # Some files record their paths, which must therefore be relative.
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        contextlib.chdir(temporary_directory),
    ):
        shutil.unpack_archive(TESTS_DIRECTORY / "checkpoints.zip", "bases")
        for kind, variants in VARIANTS.items():
            for name, (base, *edits) in variants.items():
                write_variant(kind, Path("variants", kind, name), Path("bases", base), edits)
        shutil.make_archive(str(TESTS_DIRECTORY / "variants"), "zip", "variants")


if __name__ == "__main__":
    main()
