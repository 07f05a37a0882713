"""Tells the script's own code from that of torch and of other libraries, because they must see different devices."""

import inspect
import os
from typing import Literal


class OwnCode:
    """The code of the script that the command line ``script`` runs.

    That is the code in the script's folder and in the current folder, apart from installed packages. For ``-m``, it is
    also the package of that module.
    """

    def __init__(self, script: list[str]) -> None:
        self._packages = ("__main__", script[1].partition(".")[0]) if script[0] == "-m" else ("__main__",)
        self._folders = os.getcwd() + os.sep, os.path.dirname(os.path.abspath(script[0])) + os.sep

    def who_called(self) -> Literal["script", "torch", "library"]:
        """Return whose code called the function that calls this method."""
        names = inspect.currentframe().f_back.f_back.f_globals  # type: ignore[union-attr]
        package, file = names.get("__name__", "").partition(".")[0], str(names.get("__file__"))
        if package in ("torch", "goldens"):
            return "torch"
        is_own = package in self._packages or (file.startswith(self._folders) and f"-packages{os.sep}" not in file)
        return "script" if is_own else "library"
