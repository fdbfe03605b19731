"""The flags and the process configuration that this library's workers share."""

import argparse
import ast
import importlib
import os

from benchmarks.workloads import add_assignment_flag


def add_override_flags(parser: argparse.ArgumentParser) -> None:
    add_assignment_flag(parser, "--set", "a setting of this library, as in train")
    add_assignment_flag(
        parser, "--constant", "a constant of this library, such as data.batching.MAX_LOGITS"
    )


def configure_worker(arguments: argparse.Namespace) -> None:
    """Configures the process as the command line does, and applies the `--constant` flags."""
    from seq2seq_jax.cli import process

    # The workers share one GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    process.reduce_tracing_overhead()
    for path, value in arguments.constant:
        module_name, _, name = f"seq2seq_jax.{path}".rpartition(".")
        module = importlib.import_module(module_name)
        if not hasattr(module, name):
            raise SystemExit(f"--constant={path}: {module_name} has no {name}")
        setattr(module, name, ast.literal_eval(value))
