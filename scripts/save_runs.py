"""Trains a tiny run of each family of model, and archives them with their predictions.

    python scripts/save_runs.py tests/saved/RELEASE.tar.xz [FAMILY ...]

Run it once for each release, with that release installed. An archive is never regenerated.
"""

import contextlib
import itertools
import json
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from PIL import Image

import seq2seq_jax
from seq2seq_jax.runs.results import read_metrics_log

CHECKPOINT_ARCHIVE = Path(__file__).resolve().parents[1] / "tests/pretrained/checkpoints.zip"
SCHEDULE = {
    "train.steps": 30,
    "train.eval_every": 15,
    "train.learning_rate": 0.03,
    "train.warmup": 2,
}
RESUMED_STEPS = 45
TINY_SETTINGS = SCHEDULE | {"model.embedding": 8, "model.hidden": 8}
TRANSFORMER = {"model.encoder": "transformer", "model.decoder": "transformer", "model.heads": 2}
WINDOW = {"data.history": 8, "data.horizon": 3}


def build_command(
    train_file: str,
    experiment: str | None = None,
    settings: Mapping[str, object] | None = None,
    **arguments: Any,
) -> dict[str, Any]:
    """Returns the arguments of `seq2seq_jax.train` for a tiny run."""
    base_settings = SCHEDULE if "init_from" in arguments else TINY_SETTINGS
    all_settings = base_settings | dict(settings or {})
    return {"experiment": experiment, "train": train_file, "settings": all_settings, **arguments}


# The tiny Transformers checkpoint of each imported run, and the file whose sources it is given.
IMPORTS = {
    "imported_t5": ("t5", "words.tsv"),
    "imported_bart": ("bart", "words.tsv"),
    "imported_marian": ("marian", "words.tsv"),
    "imported_whisper": ("whisper", "sounds.tsv"),
}
COMMANDS = {
    "attention": build_command("words.tsv", settings={"decode.beam": 2}),
    "location": build_command("words.tsv", "reverse"),
    "context": build_command(
        "words.tsv", settings={"model.decoder": "context", "model.cell": "rnn"}
    ),
    "copy": build_command(
        "words.tsv", settings={"model.copy": True, "model.attention": "coverage"}
    ),
    "transformer": build_command(
        "words.tsv", settings=TRANSFORMER | {"data.target_tokens": "subword"}
    ),
    "tagger": build_command("words.tsv", settings={"model.decoder": "tagger"}),
    "classifier": build_command("labels.tsv", "classify", {"data.source_tokens": "char"}),
    "language": build_command("words.tsv", "lm", {"data.window": 8}),
    "speech": build_command("sounds.tsv", "speech"),
    "picture": build_command("pictures.tsv", "caption", {"model.channels": [4]}),
    "video": build_command("clips.tsv", "caption", {"model.channels": [4]}),
    "arrays": build_command("arrays.tsv", "caption"),
    "forecast": build_command("series.csv", "forecast", WINDOW),
    "seeds": build_command("words.tsv", seeds=2),
    "lora": build_command("words.tsv", settings={"model.adapters": 2}, init_from="imported_t5"),
    "edit": build_command("inflections.tsv", "inflection"),
    "ctc": build_command("words.tsv", settings={"model.head": "ctc", "model.decoder": "none"}),
    "ensemble": build_command("inflections.tsv", "inflection", ensemble=2),
    "look_up": build_command("irregular.tsv", dev="irregular.tsv", test="irregular.tsv"),
    "many_series": build_command("shops.csv", "forecast", WINDOW),
}


def write_table(name: str, rows: Iterable[Iterable[object]], separator: str = "\t") -> None:
    Path(name).write_text("".join(separator.join(map(str, row)) + "\n" for row in rows))


def write_text_data() -> None:
    words = ["".join(word) for length in (2, 3) for word in itertools.product("abc", repeat=length)]
    write_table("words.tsv", ((word, word[::-1]) for word in words))
    write_table("labels.tsv", ((word, word[0]) for word in words))
    suffixes = {"V;PST": "ed", "V;PRS": "s"}
    write_table(
        "inflections.tsv",
        ((word, word + suffix, tags) for word in words for tags, suffix in suffixes.items()),
    )
    write_table("irregular.tsv", zip(words, words[7:] + words[:7], strict=True))


def write_series_data() -> None:
    days = np.datetime64("2020-01-01") + np.arange(90)
    rows = [(day, index % 7 + index / 9) for index, day in enumerate(days)]
    write_table("series.csv", [("date", "y"), *rows], separator=",")
    # The series end on different days.
    shop_rows = [
        (shop, day, index % 7 + day_count / 9)
        for shop, day_count in {"north": 90, "south": 80, "west": 70}.items()
        for index, day in enumerate(days[:day_count])
    ]
    write_table("shops.csv", [("unique_id", "date", "y"), *shop_rows], separator=",")


def write_media_data() -> None:
    labels = ["no", "yes"] * 5
    for index in range(len(labels)):
        class_id = index % 2
        frequency = 0.3 + class_id + index / 50
        soundfile.write(f"{index}.wav", np.sin(np.arange(1_200) * frequency) / 2, 8_000)
        np.save(f"{index}.npy", np.arange(6).reshape(3, 2) * (class_id + index / 20))
        Path(f"clip_{index}").mkdir()
        image_files = (f"{index}.png", f"clip_{index}/0.png", f"clip_{index}/1.png")
        for frame, file in enumerate(image_files):
            Image.new("L", (12, 8), color=200 * class_id + index + 9 * frame).save(file)
    patterns = {"sounds": "{}.wav", "pictures": "{}.png", "clips": "clip_{}", "arrays": "{}.npy"}
    for name, pattern in patterns.items():
        rows = [(pattern.format(index), label) for index, label in enumerate(labels)]
        write_table(f"{name}.tsv", rows)


def record_predictions(
    run: seq2seq_jax.Run | seq2seq_jax.Forecaster, train_file: str
) -> dict[str, Any]:
    """Returns inputs from `train_file`, with the texts and numbers that `run` predicts for them."""
    if isinstance(run, seq2seq_jax.Forecaster):
        forecast = run.predict(train_file)
        if isinstance(forecast, dict):
            numbers = {name: series.values.tolist() for name, series in forecast.items()}
            return {"input": train_file, "numbers": numbers}
        return {"input": train_file, "numbers": forecast.values.tolist()}
    rows = [line.split("\t") for line in Path(train_file).read_text().splitlines()[:2]]
    inputs = ["\t".join([source, *features]) for source, _, *features in rows]
    best_outputs = [outputs[0] for outputs in run.search(inputs)]
    return {
        "input": inputs,
        "texts": [output.text for output in best_outputs],
        "numbers": [output.log_prob for output in best_outputs],
        "confidences": [output.confidence for output in best_outputs],
    }


def save_imported_run(family: str) -> dict[str, Any]:
    checkpoint_name, source_file = IMPORTS[family]
    with tempfile.TemporaryDirectory() as checkpoint_directory:
        shutil.unpack_archive(CHECKPOINT_ARCHIVE, checkpoint_directory)
        run = seq2seq_jax.import_run(Path(checkpoint_directory, checkpoint_name), family)
    return record_predictions(run, source_file)


def save_trained_run(family: str) -> dict[str, Any]:
    """Trains the run of `family`, and returns what it predicts and what resuming it gives."""
    command = COMMANDS[family]
    run = seq2seq_jax.train(**command, workdir=family)
    expected = {"command": command, **record_predictions(run, command["train"])}

    shutil.copytree(family, "resumed")
    longer_command = command | {"settings": command["settings"] | {"train.steps": RESUMED_STEPS}}
    resumed_run = seq2seq_jax.train(**longer_command, workdir="resumed")
    expected["resumed_dev_losses"] = [
        read_metrics_log(member.directory)[-1]["loss"]
        for member in resumed_run.members or [resumed_run]
    ]
    shutil.rmtree("resumed")

    for event_directory in Path().glob(f"{family}/**/tensorboard"):
        shutil.rmtree(event_directory)  # Its file names contain the host name.
    for split in Path(family).glob("splits/*"):
        split.write_text(split.read_text().replace(f"{Path.cwd()}/", "../../"))
    return expected


def main(archive_path: str, *families: str) -> None:
    def remove_owner(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with (
        tarfile.open(archive_path, "x:xz") as archive,
        tempfile.TemporaryDirectory() as working_directory,
        contextlib.chdir(working_directory),
    ):
        write_text_data()
        write_series_data()
        write_media_data()
        expected = {
            family: save_imported_run(family) if family in IMPORTS else save_trained_run(family)
            for family in families or (*IMPORTS, *COMMANDS)
        }
        Path("answers.json").write_text(json.dumps(expected))
        archive.add(".", filter=remove_owner)


if __name__ == "__main__":
    main(*sys.argv[1:])
