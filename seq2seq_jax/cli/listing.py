"""The `list` subcommand. It does not import JAX, so it responds immediately."""

from seq2seq_jax.cli.flags import ParsedFlags
from seq2seq_jax.config import Settings, describe_settings, flatten_settings, format_setting
from seq2seq_jax.experiment import find_experiment, list_experiments

NAME_COLUMN_WIDTH = 12


def run_list(flags: ParsedFlags) -> None:
    """Prints the settings of `--experiment` or, without that flag, the experiments."""
    if flags.experiment:
        _, experiment = find_experiment(flags.experiment)
        _print_settings(experiment.settings)
    else:
        _print_experiments()


def _print_settings(settings: Settings) -> None:
    descriptions = describe_settings(settings)
    for path, value in flatten_settings(settings).items():
        if descriptions.get(path):
            # One unwrapped line that repeats the path, so that grep finds a setting by any term.
            print(f"# {path}: {descriptions[path]}")
        print(f"{path}={format_setting(value)}")


def _print_experiments() -> None:
    for name in list_experiments():
        _, experiment = find_experiment(name)
        print(f"{name:<{NAME_COLUMN_WIDTH}} {experiment.summary}")
        if experiment.variants:
            variants = " ".join(experiment.variants)
            print(f"{'':<{NAME_COLUMN_WIDTH}} variants, as {name}:VARIANT: {variants}")
    print("\n`list --experiment=NAME` describes each setting, with its value in that experiment.")
