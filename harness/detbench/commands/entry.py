"""The process of the `detbench` command. No crash may end it with a verdict's exit code."""

import ctypes
import os
import sys
import traceback

from detbench.commands.exit_codes import CRASHED, INTERRUPTED


def main() -> None:
    if sys.getfilesystemencoding() == "ascii":  # or no file with an accent could be opened
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONUTF8": "1"})
    _exit_with(CRASHED)
    code = CRASHED
    try:
        from detbench.commands.main import main as run_command

        run_command()
    except SystemExit as ending:
        code = ending.code if isinstance(ending.code, int) else CRASHED
    except KeyboardInterrupt:
        code = INTERRUPTED
    except BaseException:
        traceback.print_exc()
    _exit_with(code)
    sys.exit(code)


def _exit_with(code: int) -> None:
    """Make this the exit code even if a native library, out of memory, calls exit(1) itself.

    The C library runs the latest such handler first.
    """
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(code), None)
