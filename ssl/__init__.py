"""Python's own TLS module, with this folder as its package path.

In a checkout this package shadows the standard library's `ssl`. It replaces itself, so `import ssl` gives the
real module, and `python -m ssl.kmeans` still finds its entry point. Once installed, the standard library comes first,
and `zipssl_entry_points.pth` adds the same path.
"""

import importlib.machinery
import importlib.util
import os
import sys

_spec = importlib.machinery.PathFinder.find_spec("ssl", [os.path.dirname(os.__file__)])
if _spec is None or _spec.loader is None:
    raise ImportError("this Python has no ssl module")
_module = importlib.util.module_from_spec(_spec)
_module.__path__ = [os.path.dirname(__file__)]
sys.modules["ssl"] = _module
_spec.loader.exec_module(_module)
