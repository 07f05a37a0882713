"""The entry point of the `goldens` command.

parser.py defines the commands and their flags, commands/ runs each command and prints its result, and progress.py
shows progress. This module turns exceptions into messages and exit statuses.
"""

import os
import signal
import sys
from collections.abc import Sequence

from goldens.errors import GoldensError, describe_exception


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status. ``arguments`` defaults to the process's command line.

    The status is 0 for checked and right, 1 for checked and wrong, and 2 for could not check. An exception is printed
    as a message and gives 2. Ctrl-C and SIGTERM give 130, and a closed output pipe gives 141. For `--help`, `--version`
    and bad usage, argparse raises ``SystemExit``.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # SIGTERM now raises KeyboardInterrupt, like Ctrl-C
    for stream in (sys.stdout, sys.stderr):
        # Escape the characters that the stream cannot encode. `dict` does nothing, for a stream with no `reconfigure`.
        getattr(stream, "reconfigure", dict)(errors="backslashreplace")
    try:
        from goldens.cli.parser import parse

        options = parse(sys.argv[1:] if arguments is None else list(arguments))
        code = options.run(options)
        sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        return _fail("interrupted; what was finished is kept, so run it again (a replay with --resume)", 130)
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Without this, Python's final flush would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except GoldensError as error:
        return _fail(str(error))
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        return _fail(f"{place}{error.strerror or error}; check the path, permissions and free space")
    except MemoryError:
        return _fail("out of memory; select fewer cases, or lower the GOLDENS_MAX_* limits to find the file at fault")
    except ImportError as error:
        return _fail(
            f"this installation is incomplete ({describe_exception(error)}); reinstall goldens with its dependencies"
        )
    except Exception:  # Python would exit 1 here, which means "checked and wrong"
        import traceback

        return _fail(f"this is a bug in goldens, and nothing was checked:\n{traceback.format_exc()}")


def _fail(message: str, code: int = 2) -> int:
    """Print ``message`` as an error, and return the exit status ``code``."""
    print(f"goldens: error: {message}", file=sys.stderr)
    return code
