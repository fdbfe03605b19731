"""Records every state in which a kill could leave a directory, from one run of a command.

An exception is a poor simulation of SIGKILL, since `finally` blocks still run, and it needs one run
of the command for each write. Instead, an audit hook copies the directory before each write.
"""

import contextlib
import functools
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

_WRITE_EVENTS = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.symlink"}
_WRITE_EVENTS |= {"os.truncate", "ctypes.dlsym"}  # The latter precedes a call of renameat2.

# The content of each file, and None for each directory, by relative path.
DirectoryState = dict[str, bytes | None]

_recorders: list["_Recorder"] = []


def read_state(directory: str | Path) -> DirectoryState:
    """Returns the content of `directory`, without any entries that vanish while it is read."""
    state: DirectoryState = {}
    for path in sorted(Path(directory).rglob("*")):
        with contextlib.suppress(FileNotFoundError):
            state[str(path.relative_to(directory))] = None if path.is_dir() else path.read_bytes()
    return state


def restore_state(state: DirectoryState) -> Path:
    """Writes `state` into a new directory inside the working directory, and returns its path."""
    directory = Path(tempfile.mkdtemp(prefix="killed_", dir=Path.cwd()))
    for name, content in state.items():
        path = directory / name
        if content is None:
            path.mkdir(parents=True, exist_ok=True)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    return directory


@contextlib.contextmanager
def record_kill_states(directory: str | Path) -> Iterator[list[DirectoryState]]:
    """Yields a list that receives each state of `directory`, from the first to the final one.

    Example:
        with record_kill_states("parent") as states:
            export_run(run, "parent/export")
        for state in states:
            assert predict(restore_state(state) / "export") in (old_outputs, new_outputs)
    """
    _install_audit_hook()
    recorder = _Recorder(Path(directory).resolve())
    recorder.record()
    _recorders.append(recorder)
    try:
        yield recorder.states
    finally:
        _recorders.remove(recorder)
        recorder.record()


class _Recorder:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.states: list[DirectoryState] = []
        self.lock = threading.Lock()

    def record(self, truncated_path: Path | None = None) -> None:
        with self.lock:
            state = read_state(self.directory)
            if not self.states or state != self.states[-1]:
                self.states.append(state)
            if truncated_path and truncated_path.is_relative_to(self.directory):
                self.states.append(state | {str(truncated_path.relative_to(self.directory)): b""})


@functools.cache
def _install_audit_hook() -> None:
    sys.addaudithook(_handle_audit_event)


def _handle_audit_event(event: str, arguments: tuple) -> None:
    for recorder in _recorders:
        if event in _WRITE_EVENTS:
            recorder.record()
        elif event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            path, _, flags = arguments
            is_truncated = flags & os.O_TRUNC and not isinstance(path, int)
            recorder.record(Path(os.fsdecode(path)).resolve() if is_truncated else None)
