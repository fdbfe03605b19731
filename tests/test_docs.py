"""Runs the examples of the manual, each page's in one directory, and checks its references.

A page's `python` blocks run first, as one program; a block with a title is saved as that file
instead. In a `console` block, each line that starts with `$` runs, and must print the lines that
follow it, if there are any. The commands in `sh` blocks would train for too long, so only their
flags and settings are validated.
"""

import collections
import inspect
import os
import random
import re
import runpy
import shlex
from pathlib import Path

import pytest

import seq2seq_jax
from seq2seq_jax.cli.flags import parse_arguments
from seq2seq_jax.experiment import find_experiment, list_experiments
from seq2seq_jax.models.factory import BUILTIN_FACTORIES
from seq2seq_jax.training.spec import TrainSpec
from tests.support import ROOT, read_logged_metrics, run_python, run_subprocess

MANUAL_PAGES = sorted(ROOT.glob("docs/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL_PAGES]
CODE_BLOCK = re.compile(r'(?ms)^```(python|console)(?: title="(.*?)")?\n(.*?)^```')
CONSOLE_COMMAND = re.compile(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)")
PAGES_WITH_EXAMPLES = [page for page in MANUAL_PAGES if CODE_BLOCK.search(page.read_text("utf-8"))]

# With one device, a command reuses the programs that the previous one compiled.
ONE_DEVICE = {"JAX_NUM_CPU_DEVICES": "1"}
# Unlike the other tests, most pages train for long enough to repay XLA's optimizations.
OPTIMIZED_XLA = {"XLA_FLAGS": os.environ["XLA_FLAGS"].replace("level=0", "level=1")}
PAGES_WITH_SHORT_TRAINING = ("audio-and-images.md", "text-jobs.md")


def run_examples(page, environment):
    code_by_file = collections.defaultdict(str)
    for language, title, code in CODE_BLOCK.findall(page.read_text("utf-8")):
        code_by_file[title or f"examples.{language}"] += code
    for file_name, code in code_by_file.items():
        Path(file_name).write_text(code, "utf-8")

    if "examples.python" in code_by_file:
        process = run_python("examples.python", **environment)
        assert process.returncode == 0, process.stderr
    for command, expected_output in CONSOLE_COMMAND.findall(code_by_file["examples.console"]):
        process = run_subprocess(["bash", "-c", command], **environment)
        assert process.returncode == 0, (command, process.stderr)
        if expected_output:
            assert process.stdout == expected_output
        else:
            assert process.stdout


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8").lower())
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.slow
def test_readme_model_reverses_fifty_times_the_trained_length():
    run_examples(ROOT / "README.md", ONE_DEVICE | OPTIMIZED_XLA)
    run = seq2seq_jax.load("runs/reverse")
    assert (run.results["count"], run.results["exact_match"]) == (2_000, 100)
    assert read_logged_metrics("runs/reverse")[-1]["step"] < 800  # It stopped early.
    assert run.predict(["24691", "246910000"]) == ["19642", "196420000"]
    sources = ["".join(random.Random(seed).choices("123456789", k=1_000)) for seed in range(8)]
    assert run.predict(sources) == [digits[::-1] for digits in sources]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.name)
def test_page_examples_run(page):
    xla_flags = {} if page.name in PAGES_WITH_SHORT_TRAINING else OPTIMIZED_XLA
    run_examples(page, ONE_DEVICE | xla_flags)


@pytest.mark.slow
def test_shell_commands_have_valid_flags_and_settings():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    shell_code = "".join(re.findall(r"(?ms)^```sh\n(.*?)^```", text))
    commands = re.findall(r"(?m)(?:-m seq2seq_jax\.main|^seq2seq) (.*)", shell_code)
    assert len(commands) > 30
    for command in commands:
        flags = parse_arguments(shlex.split(command, comments=True))
        if not (flags.experiment or flags.train):
            continue
        _, experiment = find_experiment(flags.experiment)
        if experiment.pretrained:  # Resolving its settings would download the checkpoint.
            continue
        overrides = dict(item.split("=") for item in flags.set or [])
        spec = TrainSpec.from_arguments(flags.experiment, train=flags.train, settings=overrides)
        assert not spec.unused_settings, command


def test_gallery_has_every_experiment_and_component():
    gallery = (ROOT / "docs/gallery.md").read_text("utf-8")
    assert set(re.findall(r"--experiment=(\w+)", gallery)) == set(list_experiments())
    component_names = [name for factories in BUILTIN_FACTORIES.values() for name in factories]
    assert not [name for name in component_names if name not in gallery]


@pytest.mark.parametrize("path", ["docs/api.md", "docs/settings.md"])
def test_generated_page_matches_docstrings(path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    generate_page = runpy.run_path(str(ROOT / "scripts/generate_docs.py"))["PAGES"][path]
    assert (ROOT / path).read_text("utf-8") == generate_page(), "run scripts/generate_docs.py"


def test_api_page_has_every_public_name():
    listed_names = re.findall(r"`(\w+)", (ROOT / "docs/api.md").read_text("utf-8"))
    assert set(seq2seq_jax.__all__) <= set(listed_names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in list_anchors(target), f"{path}#{anchor}"


def test_recipes_are_under_thirty_lines():
    blocks = CODE_BLOCK.findall((ROOT / "docs/recipes.md").read_text("utf-8"))
    line_counts = [code.count("\n") for _, title, code in blocks if title]
    assert len(line_counts) >= 6
    assert max(line_counts) < 30


@pytest.mark.parametrize("name", sorted(set(seq2seq_jax.__all__) - {"marks"}))
def test_public_docstring_names_every_parameter(name):
    public = getattr(seq2seq_jax, name)
    docstring = vars(public).get("__doc__") if isinstance(public, type) else public.__doc__
    assert docstring
    assert not docstring.startswith(f"{name}(")  # A dataclass's default docstring.
    if inspect.isfunction(public):
        for parameter in inspect.signature(public).parameters:
            assert parameter in docstring
