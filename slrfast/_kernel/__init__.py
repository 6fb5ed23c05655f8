"""The compiled kernel: the modules of src/, as one namespace.

The vectorized modules are built once per instruction set, each set into its own subdirectory. The
selected subdirectory is added to this package's path, so that they import one another by the same
names in every build.
"""

# ruff: noqa: E402, F403

import importlib
import os
from importlib.util import find_spec
lazy from pathlib import Path

# Each instruction set, slowest first, maps to NumPy's names of its required CPU features. NumPy
# also checks that the OS saves the vector registers.
_REQUIRED_CPU_FEATURES = frozendict(
    baseline=(),
    avx2=("AVX2", "FMA3", "F16C"),
    avx512=("AVX2", "FMA3", "F16C", "AVX512_SKX"),
)


def _find_build_directory(instruction_set: str) -> str | None:
    """Return the directory of the modules built for `instruction_set`, or None if there are none.

    In an editable install, that directory is outside the package.
    """
    package = f"{__name__}.{instruction_set}"
    spec = find_spec(package) and find_spec(f"{package}.core")
    return os.path.dirname(spec.origin) if spec and spec.origin else None


def _is_supported(instruction_set: str) -> bool:
    features = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    return all(map(features.get, _REQUIRED_CPU_FEATURES[instruction_set]))


def list_instruction_sets() -> list[str]:
    """Return the instruction sets that are built and that this CPU supports, slowest first."""
    return list(filter(_find_build_directory, filter(_is_supported, _REQUIRED_CPU_FEATURES)))


def _select_instruction_set() -> str:
    if available_sets := list_instruction_sets():
        selected_set = os.environ.get("SLRFAST_ISA") or available_sets[-1]
        if selected_set not in available_sets:
            raise ImportError(
                "SLRFAST_ISA must be an instruction set that is built and that this CPU supports "
                f"({', '.join(available_sets)}); got {selected_set!r}"
            )
        return selected_set
    if built_sets := list(filter(_find_build_directory, _REQUIRED_CPU_FEATURES)):
        raise ImportError(
            f"slrfast was built only for {', '.join(built_sets)}, which this CPU does not support. "
            "Reinstall it on this machine, or without the Meson option instruction_sets."
        )
    raise ImportError(
        f"{Path(__file__).parents[1]} holds slrfast's source but not its compiled kernel. If that "
        "directory shadows an installed slrfast, run Python from another directory; to develop "
        "in it, run `make install` and use .venv."
    )


ISA = _select_instruction_set()
__path__ = [*__path__, str(_find_build_directory(ISA))]

from slrfast._kernel.core import *
from slrfast._kernel.events import *
from slrfast._kernel.groups import *
from slrfast._kernel.indexing import *
from slrfast._kernel.input import *
from slrfast._kernel.second_pass import *
from slrfast._kernel.series import *
from slrfast._kernel.window import *
from slrfast._kernel.work_queue import *
