import pytest


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes a file of a few dozen rows span several chunks."""
    monkeypatch.setattr("seq2seq_jax.data.disk_sequence.CHUNK_SIZE", 12)
