"""Check that the installed transformers and TRL still have the methods that our trainers override and call.

An override of a method that has been renamed is never called, and nothing else would tell.
"""

import ast
import inspect
import re
from collections.abc import Iterator
from functools import cache
from importlib.metadata import version
from itertools import product
from typing import Any

from hf_ext.system.errors import RunError

TESTED = {"transformers": "5.27.1", "trl": "1.21.0"}


def require_known_upstream(trainer: type) -> None:
    if changes := sorted(set(_changes(trainer))):
        installed = " and ".join(f"{name} {version(name)}" for name in TESTED)
        raise RunError(
            f"hf_ext cannot train safely with {installed}: {'; '.join(changes)}. Upgrade hf_ext, or install the "
            f"versions that it was tested with: pip install {' '.join('=='.join(pin) for pin in TESTED.items())}"
        )


def _changes(trainer: type) -> Iterator[str]:
    ours = [cls for cls in trainer.__mro__ if cls.__module__.startswith("hf_ext.")]
    theirs = [cls for cls in trainer.__mro__ if cls.__module__.partition(".")[0] in TESTED]
    mentioned = set().union(*(_attributes_in(inspect.getmodule(cls)) for cls in theirs))
    read, assigned = (set().union(*(_names(cls, "self", use) for cls in ours)) for use in (ast.Load, ast.Store))
    for name in read - assigned - mentioned:
        if name.startswith("_") and not hasattr(trainer, name):
            yield f"Trainer has no {name}"
    # A mixin may have a method that only another of our trainers calls.
    called = read.union(*(_names(heir, "self", ast.Load) for cls in ours for heir in _our_heirs(cls)))
    for cls in ours:
        later = trainer.__mro__[trainer.__mro__.index(cls) + 1 :]
        private = {name for name, value in vars(cls).items() if inspect.isfunction(value) and re.match("_[a-z]", name)}
        # A private method that none of our code calls is there for upstream to call.
        for name in (private - called) | _names(cls, "super()", ast.Load):
            if not any(name in vars(other) for other in later):
                yield f"Trainer has no {name}"
        for name, other in product(private, theirs):
            if name in vars(other) and name not in mentioned:
                yield f"Trainer no longer calls {name}"
            elif name in vars(other) and not _takes_the_same(vars(cls)[name], vars(other)[name]):
                yield f"Trainer.{name} takes other arguments"


def _our_heirs(cls: type) -> Iterator[type]:
    heirs: list[type] = cls.__subclasses__()
    for heir in heirs:
        if heir.__module__.startswith("hf_ext."):
            yield from (heir, *_our_heirs(heir))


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
def _names(cls: type, owner: str, use: type) -> set[str]:
    """The attributes of `owner` that the class's code loads, or stores."""
    nodes = (node for node in ast.walk(ast.parse(inspect.getsource(cls))) if isinstance(node, ast.Attribute))
    return {node.attr for node in nodes if isinstance(node.ctx, use) and ast.unparse(node.value) == owner}
