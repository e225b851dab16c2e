"""Check that the installed transformers and TRL still have the methods that our trainers override and call.

An override of a method that has been renamed is never called, and nothing else would tell.
"""

import ast
import inspect
import re
from collections.abc import Iterator
from functools import cache
from importlib.metadata import version
from typing import Any, NamedTuple

from hf_ext.system.errors import RunError

TESTED = {"transformers": "5.27.1", "trl": "1.21.0"}


def require_known_upstream(trainer: type) -> None:
    if changes := sorted(set(_changes(trainer))):
        installed = " and ".join(f"{name} {version(name)}" for name in TESTED)
        raise RunError(
            f"hf_ext cannot train safely with {installed}: {'; '.join(changes)}. Upgrade hf_ext, or install the "
            f"versions that it was tested with: pip install {' '.join('=='.join(pin) for pin in TESTED.items())}"
        )


class _Uses(NamedTuple):
    """The names that a class's code looks up."""

    on_super: set[str]
    called: set[str]
    read: set[str]
    assigned: set[str]


def _changes(trainer: type) -> Iterator[str]:
    ours = [cls for cls in trainer.__mro__ if cls.__module__.startswith("hf_ext.")]
    theirs = [cls for cls in trainer.__mro__ if cls.__module__.partition(".")[0] in TESTED]
    mentioned = set().union(*(_attributes_in(inspect.getmodule(cls)) for cls in theirs))
    uses = _Uses(*(set().union(*names) for names in zip(*map(_uses, ours), strict=True)))

    for name in uses.read - uses.assigned:
        if _is_private(name) and not hasattr(trainer, name) and (name in uses.called or name not in mentioned):
            yield f"Trainer has no {name}"
    for cls in ours:
        later = trainer.__mro__[trainer.__mro__.index(cls) + 1 :]
        methods = {name: method for name, method in vars(cls).items() if inspect.isfunction(method)}
        # A private method that none of our code calls is there for upstream to call.
        overrides = {name for name in methods if _is_private(name) and name not in uses.read}
        for name in overrides | _uses(cls).on_super:
            if not any(name in vars(other) for other in later):
                yield f"Trainer has no {name}"
        for name in filter(_is_private, methods):
            for original in (vars(other)[name] for other in theirs if name in vars(other)):
                if name not in mentioned:
                    yield f"Trainer no longer calls {name}"
                elif not _takes_the_same(methods[name], original):
                    yield f"Trainer.{name} takes other arguments"


def _is_private(name: str) -> bool:
    return name.startswith("_") and not name.startswith("__")


def _takes_the_same(*functions: Any) -> bool:
    """Whether the parameters have the same names in the same order, up to where either has `*args` or `**kwargs`."""
    for pair in zip(*([*inspect.signature(f).parameters.values(), None] for f in functions), strict=False):
        if any(p and p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in pair):
            return True
        if len({p and p.name for p in pair}) > 1:
            return False
    return True


@cache
def _attributes_in(module: Any) -> set[str]:
    return set(re.findall(r"\.(_\w+)", inspect.getsource(module)))


@cache
def _uses(cls: type) -> _Uses:
    uses = _Uses(set(), set(), set(), set())
    nodes = list(ast.walk(ast.parse(inspect.getsource(cls))))
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    for node in nodes:
        if not isinstance(node, ast.Attribute):
            continue
        if (owner := ast.unparse(node.value)) == "super()":
            uses.on_super.add(node.attr)
        elif owner == "self":
            (uses.assigned if isinstance(node.ctx, ast.Store) else uses.read).add(node.attr)
            if node in called:
                uses.called.add(node.attr)
    return uses
