"""Keeping secrets and the home folder out of what is made to be sent away: run files, reports and repro folders."""

import hashlib
import os
import re
from collections.abc import Mapping
from functools import cache

_SECRET_NAME = re.compile(r"TOKEN(?!S|IZ)|SECRET|PASSW|CREDENTIAL|COOKIE|KEYS?(_|$)|(^|_)(PASS|AUTH|AK|SK)(_|$)|_PWD")
_SHORTEST_SECRET = 8  # a shorter value would also be found where it is no secret
_LOGIN_IN_URL = re.compile(r"(?<=://)[^\s/@\"<>]+(?=@)")
# Values that hold no secret, whatever the variable: switches, short numbers and lists of them, and plain paths.
_PLAIN_VALUE = re.compile(
    r"|(?i:true|false|on|off|yes|no)|-?\d{1,5}([,.]\d{1,5})*|[~/][\w./+-]*(:[~/][\w./+-]*)*:?|hidden [0-9a-f]{6}"
)
# Variables whose values are known to be options in words.
_OPTIONS = re.compile(
    r"ATEN_CPU_CAPABILITY|MKL_CBWR|MKL_ENABLE_INSTRUCTIONS|(ONEDNN|DNNL)_(MAX_CPU_ISA|CPU_ISA_HINTS|DEFAULT_FPMATH_MODE)"
    r"|PYTORCH_\w+_ALLOC_CONF|CUBLAS_WORKSPACE_CONFIG|TORCHINDUCTOR_\w*BACKENDS?|NPU_INDUCTOR_FALLBACK_LIST"
    r"|ACL_OP_COMPILER_CACHE_MODE"
)


def redact(text: str) -> str:
    """Return the text with `~` for the home folder, and `***` for logins in URLs and for secret variables' values."""
    for secret in _secrets():
        text = text.replace(secret, "***")
    return without_home(_LOGIN_IN_URL.sub("***", text))


def without_home(text: str) -> str:
    """Return the text with `~` for the home folder. `os.path.expanduser` undoes that for a path."""
    pattern = _home_pattern(os.path.expanduser("~"))
    return pattern.sub("~", text) if pattern else text


@cache
def _home_pattern(home: str) -> re.Pattern[str] | None:
    spellings = [re.escape(it) for it in (home.rstrip("/"), os.path.realpath(home)) if len(it) > 1]
    return re.compile(rf"(?<![\w.~/-])({'|'.join(spellings)})(?![\w.-])") if spellings else None


@cache
def _secrets() -> list[str]:
    values = (value for name, value in os.environ.items() if _SECRET_NAME.search(name.upper()))
    secrets = (it for it in values if len(it) >= _SHORTEST_SECRET and not (it[0] == "/" and os.path.exists(it)))
    return sorted(secrets, key=len, reverse=True)


def public_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """Return a run's environment with only those values of variables that are known to hold no secret.

    A variable whose name speaks of a secret is left out. Any other gets a short digest, which shows when it changes.
    """
    public = {}
    for name, value in environment.items():
        if not name[:1].isupper() or _OPTIONS.fullmatch(name):
            public[name] = value
        elif not _SECRET_NAME.search(name.upper()):
            digest = hashlib.sha256(value.encode(errors="replace")).hexdigest()[:6]
            public[name] = without_home(value) if _PLAIN_VALUE.fullmatch(value) else f"hidden {digest}"
    return public
