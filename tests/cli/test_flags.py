import re

import pytest

from seq2seq_jax import UserError
from seq2seq_jax.cli.flags import SUBCOMMANDS, parse_arguments
from seq2seq_jax.main import run_command


def test_help_lists_subcommands(capsys):
    assert run_command(["--help"]) == 0
    assert re.findall(r"(?m)^  (\w+)", capsys.readouterr().out) == list(SUBCOMMANDS)


@pytest.mark.parametrize("name", SUBCOMMANDS)
def test_subcommand_help_lists_only_its_flags(name, capsys):
    assert run_command([name, "--help"]) == 0
    listed_flags = re.findall(r"(?m)^  --(\w+)", capsys.readouterr().out)
    assert tuple(listed_flags) == SUBCOMMANDS[name].flag_names
    assert ("n_best" in listed_flags) == (name in ("predict", "export"))


@pytest.mark.parametrize(
    ("command", "expected_flag"),
    [
        ("predict --num_beams=4", "--beam"),
        ("predict --max_new_tokens=4", "--max_length"),
        ("predict --num_return_sequences=4", "--n_best"),
        ("predict --checkpoint=run", "--workdir"),
        ("--output_dir=run", "--workdir"),
        ("--valid=dev.tsv", "--dev"),
        ("--num_beams=4", "--set decode.beam"),
        ("train --lr=0.1", "--set train.learning_rate"),
    ],
)
def test_parse_arguments_suggests_flag_that_subcommand_takes(command, expected_flag):
    with pytest.raises(UserError, match=f"did you mean '{expected_flag}'"):
        parse_arguments(command.split())
