"""The entry point of the `detbench` process.

Python exits with code 1 on a crash, but our code 1 is a verdict, such as "regression". This module
wraps everything, even the imports, so that a crash exits with `CRASHED` instead.
"""

import ctypes
import os
import sys
import traceback

from detbench.commands.exit_codes import CRASHED, INTERRUPTED


def main() -> None:
    """Run the command line, and end the process with the right exit code."""
    if sys.getfilesystemencoding() == "ascii":
        # Restart in UTF-8 mode, or no file with an accent in its name could be opened.
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONUTF8": "1"})
    _force_exit_code(CRASHED)
    code = CRASHED
    try:
        from detbench.commands.main import main as run_command_line

        run_command_line()
    except SystemExit as system_exit:
        code = system_exit.code if isinstance(system_exit.code, int) else CRASHED
    except KeyboardInterrupt:
        code = INTERRUPTED
    except BaseException:
        traceback.print_exc()
    _force_exit_code(code)
    sys.exit(code)


def _force_exit_code(code: int) -> None:
    """Make `code` the exit code on Linux, even if a native library calls exit(1) itself.

    Some libraries do that when they run out of memory. This registers `_exit(code)` as a C exit
    handler. The C library runs the newest handler first, so the latest call wins.
    """
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(code), None)
