"""Sample files and helpers that the tests of `seq2seq_jax.data` share."""

import functools
import io
import json
from pathlib import Path

import openpyxl

from seq2seq_jax.data.readers.options import ReadOptions
from seq2seq_jax.data.tokenizer import Tokenizer
from seq2seq_jax.data.tokenizer_pair import TokenizedTexts
from seq2seq_jax.experiment import find_experiment
from seq2seq_jax.tasks.text.formats import PairFormat
from seq2seq_jax.tasks.text.modality import Modality

SAMPLE_PAIRS = [("été", "e t e"), ("007", "null"), ("#x", "ʃ a")]
SAMPLE_TSV = "été\te t e\n007\tnull\n#x\tʃ a\n"
SAMPLE_CSV = SAMPLE_TSV.replace("\t", ",")
SAMPLE_JSONL = "".join(
    json.dumps({"source": source, "target": target}) + "\n" for source, target in SAMPLE_PAIRS
)


def write_file(name, content):
    """Writes bytes, or a string as UTF-8 with its line breaks unchanged, and returns `name`."""
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def write_tsv(rows):
    return write_file("a.tsv", "".join("\t".join(map(str, row)) + "\n" for row in rows))


def format_sample(row_template, header=""):
    """Returns `SAMPLE_PAIRS` as lines, with the source as {0} and the target as {1}."""
    return header + "".join(row_template.format(*pair) + "\n" for pair in SAMPLE_PAIRS)


def build_workbook(*sheets):
    """Returns an .xlsx file with the sheets page0, page1 and so on, each a list of rows."""
    workbook = openpyxl.Workbook()
    for index, rows in enumerate(sheets):
        sheet = workbook.create_sheet(f"page{index}", index)
        for row in rows:
            sheet.append(row)
    file = io.BytesIO()
    workbook.save(file)
    return file.getvalue()


def to_pairs(examples):
    return [example.to_pair() for example in examples]


def read_sources(path, options=None, features=False):
    """Returns the inputs that `predict` reads from `path`."""
    pair_format = PairFormat(has_feature_column=features)
    return list(pair_format.read_inputs(path, options or ReadOptions()))


@functools.cache
def get_format(experiment_name):
    """Returns the file format of an experiment, or the default format for ""."""
    if not experiment_name:
        return PairFormat()
    _, experiment = find_experiment(experiment_name)
    return Modality.from_settings(experiment.settings).format


def read_experiment_pairs(experiment_name, path, **options):
    return to_pairs(get_format(experiment_name).read_pairs(path, ReadOptions(**options)))


def read_experiment_sources(experiment_name, path):
    pair_format = get_format(experiment_name)
    lines = pair_format.read_inputs(path, ReadOptions())
    return [pair_format.make_query(line, "").source for line in lines]


def fit_tokenizer(texts, **fields):
    """Returns a tokenizer with the given fields, whose vocabulary covers `texts`."""
    tokenizer = Tokenizer(**fields)
    counts = TokenizedTexts.from_texts(tokenizer, texts).count_tokens()
    return tokenizer.extend_vocabulary(tokenizer.select_vocabulary(counts))


def snapshot_dataset(dataset):
    """Returns all that training reads from a prepared dataset."""
    sides = (dataset.sources, dataset.targets)
    return {
        "metadata": dataset.build_metadata(settings=None),
        "examples": list(dataset.pairs),
        "held_out": {name: split.pairs for name, split in dataset.held_out.items()},
        "hashes": dataset.train_hashes.tolist(),
        "arrays": [array.tolist() for side in sides for array in vars(side).values()],
    }
