"""The public modules and functions reject arguments that they could misinterpret."""

import jax
import numpy as np
import pytest

import seq2seq_jax as s2s

KEY = jax.random.key(0)
XS = np.ones((1, 2, 4))
MASK = np.ones((1, 2), bool)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: s2s.TransformerEncoder(8, positions="rope"), "unknown positions 'rope'"),
        (lambda: s2s.TransformerDecoder(8, positions=None), "choose from: sinusoidal"),
        (lambda: s2s.RNNEncoder(8, direction="bidirectional"), "choose from: both, forward"),
        (lambda: s2s.RNNEncoder(8, pyramid=2), "from 0 to layers=1"),
        (lambda: s2s.RNNEncoder(8, dropout=30).init(KEY, XS, MASK), "from 0 to 1, not 30"),
        (lambda: s2s.draw_forcing(KEY, 0.5, (1, 2), feed="sampled"), "did you mean 'sample'"),
        (lambda: s2s.draw_forcing(KEY, 0.5, (1, 2), per="tokens"), "did you mean 'token'"),
        (lambda: s2s.draw_forcing(KEY, 90, (1, 2)), "ratio=90 .* from 0 to 1"),
        (lambda: s2s.sampler(KEY[None], s2s.Sampling(temperature=-1)), "must be 0 or more"),
        (lambda: s2s.sampler(KEY[None], s2s.Sampling(top_p=90)), "at most 1"),
        (lambda: s2s.wu_penalty(-1), "0 or more"),
        (lambda: s2s.average_penalty(-0.5), "0 or more"),
    ],
)
def test_invalid_argument_is_rejected(call, message):
    with pytest.raises(s2s.UserError, match=message):
        call()
