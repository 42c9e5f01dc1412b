"""Gives TVM the names of our pipeline and passes, now or whenever TVM comes to be imported."""

import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

_PIPELINES = "tvm.relax.pipeline"


def register_with_tvm() -> None:
    if _PIPELINES in sys.modules:
        importlib.import_module("relax_cse._versions")
        _register(sys.modules[_PIPELINES])
    else:
        sys.meta_path.insert(0, _OnImport())


def _register(pipelines: ModuleType) -> None:
    pipelines.PIPELINE_MAP["relax_cse"] = _deferred("relax_cse.backend.build", "pipeline")
    # This is where `Sequential` looks for a pass that another names in `required=`.
    for name in "EliminateCommonSubexpr", "Optimize":
        make = _deferred("relax_cse", name)
        sys.modules["tvm_ffi"].register_global_func(f"transform.relax_cse.{name}", make, True)


def _deferred(module: str, name: str) -> Callable[..., Any]:
    return lambda **options: getattr(importlib.import_module(module), name)(**options)


class _OnImport(importlib.abc.MetaPathFinder):
    """It acts once, on one module, and then takes itself off the list."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != _PIPELINES:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _register(module)
            sys.meta_path.remove(self)

        spec.loader.exec_module = execute_and_register
        return spec  # type: ignore[no-any-return]
