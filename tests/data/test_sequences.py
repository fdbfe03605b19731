import numpy as np

from seq2seq_jax.data.sequences import PADDING_INDEX, Sequences


def test_pad_batch_pads_sequences_of_vectors():
    frames = Sequences(np.arange(6.0).reshape(3, 2), lengths=np.array([1, 2]))
    values, mask = frames.pad_batch(np.array([1, PADDING_INDEX, 0]), length=2)
    assert values.tolist() == [[[2, 3], [4, 5]], [[0, 0], [0, 0]], [[0, 1], [0, 0]]]
    assert mask.tolist() == [[True, True], [False, False], [True, False]]
