"""Writes the module to a folder at each stage."""

import os
import pathlib
import re

import tvm


class Dumps:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = pathlib.Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)

    def write(self, number: int, name: str, mod: tvm.IRModule) -> None:
        """The text is for reading and comparing, so it leaves out the data of constants."""
        path = self._folder / f"{number:03}-{re.sub(r'[^A-Za-z0-9_.]', '_', name)[:100]}.py"
        partial = path.with_suffix(f".{os.getpid()}.partial")
        try:
            partial.write_text(mod.script(), encoding="utf-8")
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
