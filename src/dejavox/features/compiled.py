"""Numba helpers: the decorator that compiles every inner loop, and a popcount intrinsic."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.extending import intrinsic

_F = TypeVar("_F", bound=Callable[..., Any])


def compiled(function: _F) -> _F:
    """Compile with Numba on first use, and keep the machine code on disk where possible."""
    options: dict[str, Any] = {"fastmath": True, "nogil": True, "error_model": "numpy"}
    try:
        return cast(_F, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # Numba found no folder that it may write to.
        return cast(_F, numba.njit(**options)(function))


def _ctpop(context: Any, word: Any) -> Any:
    return word(word), lambda context, builder, types, arguments: builder.ctpop(arguments[0])


popcount = cast(Callable[[Any], int], intrinsic(_ctpop))
"""Count the set bits in an integer. Only compiled code can call this."""
