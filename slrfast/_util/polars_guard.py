"""A check that Polars can run. Importing this module registers a hook that tracks forks."""

import os
import sys
from contextlib import suppress
from importlib import import_module

_POLARS_THREAD_NAMES = b"polars-0", b"async-executor"


class _ForkState:
    """Tracks forks made after Polars has started its threads, which deadlock it in the child."""

    has_used_polars = False
    parent_had_threads = False
    is_unsafe_child = False

    @classmethod
    def record_parent_threads(cls) -> None:
        cls.parent_had_threads = cls.has_used_polars
        # The caller may have started Polars' threads.
        if "polars" in sys.modules and not cls.has_used_polars:
            with suppress(OSError):  # /proc exists only on Linux.
                for thread_id in os.listdir("/proc/self/task"):
                    with (
                        suppress(OSError),
                        open(f"/proc/self/task/{thread_id}/comm", "rb") as name_file,
                    ):
                        cls.parent_had_threads |= name_file.read().startswith(_POLARS_THREAD_NAMES)

    @classmethod
    def mark_child_process(cls) -> None:
        cls.is_unsafe_child |= cls.parent_had_threads


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_ForkState.record_parent_threads, after_in_child=_ForkState.mark_child_process
    )


def require_polars() -> None:
    """Raise if Polars is not installed, or would deadlock in this process."""
    try:
        import_module("polars")
    except ImportError as error:
        raise ImportError(
            "reading files requires Polars, which cannot be imported: pip install polars"
        ) from error
    if _ForkState.is_unsafe_child:
        raise RuntimeError(
            "Polars deadlocks in a process that was forked after Polars had run; use the start "
            'method "spawn", as in multiprocessing.get_context("spawn").Pool()'
        )
    _ForkState.has_used_polars = True
