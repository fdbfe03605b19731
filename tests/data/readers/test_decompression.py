import re
from compression import bz2, gzip, lzma, zstd

import pytest

from seq2seq_jax import UserError, read_pairs
from tests.data.support import SAMPLE_JSONL, SAMPLE_PAIRS, SAMPLE_TSV, write_file

MODULES = {".gz": gzip, ".bz2": bz2, ".xz": lzma, ".zst": zstd}


@pytest.mark.parametrize("suffix", MODULES)
def test_concatenated_streams_are_read_by_the_inner_suffix(suffix):
    content = MODULES[suffix].compress(SAMPLE_JSONL.encode()) * 2
    assert read_pairs(write_file(f"a.jsonl{suffix.upper()}", content)) == SAMPLE_PAIRS * 2


@pytest.mark.parametrize("suffix", MODULES)
def test_truncated_file_is_named_with_its_first_unreadable_line(suffix):
    stream = MODULES[suffix].compress(SAMPLE_TSV.encode())
    with pytest.raises(UserError, match=re.escape(f"a.tsv{suffix}, line 7: truncated")):
        read_pairs(write_file(f"a.tsv{suffix}", stream * 2 + stream[:10]))


@pytest.mark.parametrize("suffix", MODULES)
def test_uncompressed_content_is_rejected(suffix):
    with pytest.raises(UserError, match=f"line 1: .*not a {suffix} file"):
        read_pairs(write_file(f"a.tsv{suffix}", SAMPLE_TSV))


@pytest.mark.parametrize("suffix", MODULES)
def test_invalid_later_stream_is_not_taken_for_the_end(suffix):
    content = MODULES[suffix].compress(SAMPLE_TSV.encode()) + b"invalid"
    with pytest.raises(UserError, match="line 4: truncated, damaged"):
        read_pairs(write_file(f"a.tsv{suffix}", content + b"." * 300_000))
