"""Natural sort order."""

from seq2seq_jax.sorting import get_natural_sort_key


def test_natural_sort_key_compares_integers_by_value():
    names = ["frame_1.9.png", "frame_1.10.png", "frame_9.png", "frame_10.png"]
    assert sorted(set(names), key=get_natural_sort_key) == names


def test_natural_sort_key_compares_decimals_by_value_on_request():
    names = ["rate=0.05", "rate=0.1", "rate=2", "rate=10"]
    keys = [get_natural_sort_key(name, parse_decimals=True) for name in names]
    assert keys == sorted(keys)
