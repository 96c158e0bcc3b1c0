"""Load a user's module or function, named by file path or by import name."""

import hashlib
import sys
from collections.abc import Callable
from importlib import import_module, util
from pathlib import Path
from types import ModuleType
from typing import Any

from verl_ext.errors import UsageError


def load_module(name: str) -> ModuleType:
    """Import `package.module`, or run `path/to/file.py` once per process."""
    try:
        return _load_file(Path(name).expanduser().resolve()) if name.endswith(".py") else import_module(name)
    except Exception as error:
        raise UsageError(
            f"Cannot load {name}: {type(error).__name__}: {error}. "
            "Give a .py file or an importable module, present on every node."
        ) from error


def load_function(name: str) -> Callable[..., Any]:
    """Load `module:function`, where the module is named as for `load_module`."""
    module, _, attribute = name.rpartition(":")
    function = getattr(load_module(module), attribute, None)
    if not callable(function):
        raise UsageError(f"{module} has no function {attribute!r}. Write it as FILE.py:FUNCTION.")
    return function


def _load_file(path: Path) -> ModuleType:
    key = f"verl_ext_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if key not in sys.modules:
        spec = util.spec_from_file_location(key, path)
        assert spec is not None
        assert spec.loader is not None
        # So that it can import the files beside it, as when it is run as a script.
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        sys.modules[key] = module = util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[key]
            raise
    return sys.modules[key]
