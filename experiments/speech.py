"""Speech recognition with joint CTC and attention. An example is an audio path and a transcript."""

import dataclasses
import io
import itertools
import random
import re
import wave
from typing import Any

from seq2seq_jax import (
    DataContext,
    DataProfile,
    DataSettings,
    Experiment,
    ModelSettings,
    Settings,
    Splits,
    TrainSettings,
)

SETTINGS = Settings(
    data=DataSettings(form="audio", max_length=3_000),
    model=ModelSettings(
        hidden=128,
        encoder_layers=3,
        pyramid=3,
        attention="convolutional",
        dropout=0.1,
        masking=0.15,
    ),
    train=TrainSettings(
        effort=0.45,
        batch_size=32,
        max_buckets=3,
        optimizer="muon",
        metrics=("word_error_rate", "symbol_error_rate", "exact_match"),
    ),
)

# The other settings are the imported checkpoint's. Whisper expects audio that is padded to 30
# seconds. It adapts quickly to `min_seconds=0`, which makes short recordings many times faster.
WHISPER_SETTINGS = Settings(
    data=DataSettings(form="audio", min_seconds=0),
    train=TrainSettings(
        effort=0.08,
        min_steps=300,
        learning_rate=0.0001,
    ),
    model=ModelSettings(masking=0.1),
)

DIGIT_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
SPEAKERS = ("george", "jackson", "lucas", "nicolas", "theo", "yweweler")
SAMPLE_RATE = 8_000
BYTES_PER_SAMPLE = 2
MAX_SMALL_CORPUS_SIZE = 3_000


def generate_pause(rng: random.Random) -> bytes:
    """Returns up to 250 ms of silence. It is empty half the time, so words also run together."""
    sample_count = max(rng.randint(-SAMPLE_RATE // 4, SAMPLE_RATE // 4), 0)
    return bytes(BYTES_PER_SAMPLE * sample_count)


def encode_wav(samples: bytes) -> bytes:
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setnchannels(1)
        file.setsampwidth(BYTES_PER_SAMPLE)
        file.setframerate(SAMPLE_RATE)
        file.writeframes(samples)
    return buffer.getvalue()


def generate_digit_strings(context: DataContext, takes: range, count: int) -> list[tuple[str, str]]:
    """Returns `count` recordings of 1 to 4 digits by one speaker, joined from the given `takes`."""
    clips = {}
    for digit, speaker, take in itertools.product(range(10), SPEAKERS, takes):
        with wave.open(str(context.fetch(f"fsdd/{digit}_{speaker}_{take}.wav"))) as file:
            clips[digit, speaker, take] = file.readframes(file.getnframes())

    rng = context.random
    pairs = []
    for _ in range(count):
        speaker = rng.choice(SPEAKERS)
        digits = rng.choices(range(10), k=rng.randint(1, 4))
        samples = b""
        for digit in digits:
            samples += generate_pause(rng)
            samples += clips[digit, speaker, rng.choice(takes)]
        samples += generate_pause(rng)
        path = context.save("digits.wav", encode_wav(samples))
        pairs.append((path, " ".join(DIGIT_WORDS[digit] for digit in digits)))
    return pairs


def load_spoken_digits(context: DataContext) -> Splits:
    """Returns strings of digits from FSDD, in which takes 0 to 4 are the official test set."""
    return Splits(
        train=generate_digit_strings(context, takes=range(7, 20), count=6_000),
        dev=generate_digit_strings(context, takes=range(5, 7), count=400),
        test=generate_digit_strings(context, takes=range(5), count=1_000),
    )


def read_an4_split(context: DataContext, name: str, lowercase: bool) -> list[dict[str, str]]:
    file_ids = context.fetch(f"an4/etc/an4_{name}.fileids").read_text("ascii").splitlines()
    lines = context.fetch(f"an4/etc/an4_{name}.transcription").read_text("ascii").splitlines()
    rows = []
    for file_id, line in zip(file_ids, lines, strict=True):
        text = re.sub(r"</?s>|\(.*\)", "", line).strip()  # A line is "<s> TEXT </s> (ID)".
        rows.append(
            {
                "path": str(context.fetch(f"an4/wav/{file_id}.wav")),
                "text": text.lower() if lowercase else text,
                "speaker": file_id.split("/")[1],
            }
        )
    return rows


def load_an4(context: DataContext, lowercase: bool = False) -> Splits:
    """Returns AN4: spelled names, numbers and commands. Dev is held out from train, by speaker."""
    return Splits(
        train=read_an4_split(context, "train", lowercase),
        test=read_an4_split(context, "test", lowercase),
    )


def load_lowercase_an4(context: DataContext) -> Splits:
    """Returns AN4 in lower case. Whisper would split an uppercase word into many short tokens."""
    return load_an4(context, lowercase=True)


def choose_settings(profile: DataProfile) -> dict[str, Any]:
    """Returns the overrides for the default model: joint CTC, and speed perturbation.

    They do not apply if the user configures the model.
    """
    overrides = {"model.head": "ctc", "decode.beam": 4, "data.speeds": (0.9, 1.0, 1.1)}
    if profile.examples > MAX_SMALL_CORPUS_SIZE:
        return overrides
    # A small corpus needs about 40 epochs, and learns more from small batches.
    steps = int(round(2.5 * profile.examples, -2))
    steps = min(max(steps, 1_000), 3_000)
    return overrides | {
        "train.steps": steps,
        "train.eval_every": steps // 4,
        "train.batch_size": 16,
        "train.max_buckets": 2,
    }


def get_experiment() -> Experiment:
    ctc_model = dataclasses.replace(SETTINGS.model, decoder="none", head="ctc")
    ctc_settings = dataclasses.replace(SETTINGS, model=ctc_model)
    variants = {
        "an4": Experiment(SETTINGS, load_an4, choose=choose_settings),
        "ctc": Experiment(ctc_settings, load_an4, choose=choose_settings),
        "whisper": Experiment(
            WHISPER_SETTINGS,
            load_lowercase_an4,
            data_settings={"data.language": "en"},
            pretrained="openai/whisper-tiny@169d4a4341b33bc18d8881c4b69c2e104e1cc0af",
        ),
    }
    summary = "transcribe speech; by default, strings of digits"
    return Experiment(SETTINGS, load_spoken_digits, summary, variants, choose=choose_settings)
