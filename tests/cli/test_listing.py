from seq2seq_jax import Settings
from seq2seq_jax.config import flatten_settings
from seq2seq_jax.main import run_command


def test_list_prints_experiments_and_variants(capsys):
    assert run_command(["list"]) == 0
    output = capsys.readouterr().out
    for expected in ("addition ", "autoencoder ", "sort ", "g2p:VARIANT", " kor "):
        assert expected in output


def test_list_prints_each_setting_below_its_description(capsys):
    assert run_command(["list", "--experiment=reverse"]) == 0
    lines = capsys.readouterr().out.splitlines()
    paths = list(flatten_settings(Settings()))
    assert [line.partition(":")[0] for line in lines[0::2]] == [f"# {path}" for path in paths]
    assert [line.partition("=")[0] for line in lines[1::2]] == paths
    assert "model.attention=location" in lines
    assert "EMA decay" in lines[lines.index("train.average=0.999") - 1]
