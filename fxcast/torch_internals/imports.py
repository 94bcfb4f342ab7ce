"""Patch a module of torch's when somebody imports it, which may take seconds or never happen."""

import importlib.machinery
import sys
from collections.abc import Callable
from typing import Any


class _Watcher:
    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then = name, then

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = name == self._name and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return None
        execute = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            execute(module)
            del spec.loader.exec_module
            # A new list, because an import in progress may be going through the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            self._then()

        vars(spec.loader)["exec_module"] = exec_module
        return spec


def after_import(name: str, then: Callable[[], None]) -> None:
    if name in sys.modules:
        then()
    else:
        sys.meta_path.insert(0, _Watcher(name, then))
