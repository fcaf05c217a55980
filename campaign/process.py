"""Child processes that cannot outlive their parent. The Python package's tests use them too."""

import os
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any


class Tethered(subprocess.Popen[bytes]):
    """A process that ends, with its descendants, on `end` or when this one dies in any way."""

    def __init__(self, command: Sequence[str | Path], **options: Any) -> None:
        # The guard reads a pipe that only this process holds open.
        guard = ["sh", "-c", "read _; kill -KILL 0"]
        self._guard = subprocess.Popen(guard, stdin=subprocess.PIPE, process_group=0)
        try:
            group = self._guard.pid
            super().__init__(command, stdin=subprocess.DEVNULL, process_group=group, **options)
        except BaseException:
            self._guard.communicate()
            raise

    def end(self) -> None:
        """As `kill -9` does."""
        if self._guard.returncode is None:
            os.killpg(self._guard.pid, signal.SIGKILL)
            self._guard.communicate()
            self.wait()
