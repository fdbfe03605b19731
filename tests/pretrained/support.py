"""Helpers that edit a copy of a tiny checkpoint."""

import json
import shutil
from pathlib import Path


def copy_checkpoint(checkpoints, name):
    """Copies a tiny checkpoint to ./edited, and returns that path."""
    return Path(shutil.copytree(checkpoints / name, "edited"))


def update_json(path, **fields):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | fields))
