"""Hot loops, which numba compiles when they are first called."""

import threading
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

lazy from numba import njit

# No kernel is passed as a function pointer, so none needs the time to compile a C wrapper.
_DEFAULT_OPTIONS = frozendict(nogil=True, no_cfunc_wrapper=True)
_dispatcher_lock = threading.Lock()


def can_cache(function: Callable[..., Any]) -> bool:
    """Return whether numba finds a writable cache directory for `function`.

    It finds none if the installation and the home directory are read-only, and ``cache=True`` then raises.
    """
    try:
        njit(cache=True)(function)  # compiles nothing
    except RuntimeError:
        return False
    return True


class Kernel:
    """A compiled function that releases the GIL, and is cached on disk where possible.

    numba is imported only at the first call, so a command that computes nothing does not wait for it.
    """

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self._function = function
        self._options = options
        self._dispatcher: Any = None
        update_wrapper(self, function)

    def __call__(self, *arguments: Any) -> Any:
        dispatcher = self._dispatcher or self._get_dispatcher()
        return dispatcher(*arguments)

    @property
    def _numba_type_(self) -> Any:
        """The attribute that numba reads when one kernel calls another."""
        return self._get_dispatcher()._numba_type_

    def _get_dispatcher(self) -> Any:
        with _dispatcher_lock:
            if self._dispatcher is None:
                cache = can_cache(self._function)
                self._dispatcher = njit(cache=cache, **(_DEFAULT_OPTIONS | self._options))(self._function)
        return self._dispatcher


def compile_kernel(**options: Any) -> Callable[[Callable[..., Any]], Kernel]:
    """Return a decorator that makes a function a `Kernel`. `options` are those of ``numba.njit``."""
    return partial(Kernel, options=options)
