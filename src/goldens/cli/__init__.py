"""The `goldens` command."""

import os
import signal
import sys
from collections.abc import Sequence

from goldens.errors import GoldensError, describe


def main(arguments: Sequence[str] | None = None) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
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
        return _fail(f"this installation is incomplete ({describe(error)}); reinstall goldens with its dependencies")
    except Exception:  # Python's own status for this is 1, which would read as "checked and wrong"
        import traceback

        return _fail(f"this is a bug in goldens, and nothing was checked:\n{traceback.format_exc()}")


def _fail(message: str, code: int = 2) -> int:
    print(f"goldens: error: {message}", file=sys.stderr)
    return code
