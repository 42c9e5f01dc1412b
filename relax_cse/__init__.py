"""Scoped common-subexpression elimination for Apache TVM's Relax IR, and the passes around it."""

import importlib as _importlib
import typing as _typing

from relax_cse import _startup

if _typing.TYPE_CHECKING or not _startup.is_command():
    from relax_cse._api import *  # noqa: F403
    from relax_cse._api import __all__ as __all__
else:

    def __getattr__(name):  # a script that the command reads may use the package
        if name.startswith("_") and name != "__all__":
            raise AttributeError(name)
        return getattr(_importlib.import_module("relax_cse._api"), name)
