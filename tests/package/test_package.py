"""Import-time dependencies, kernel selection and the default number of threads."""

import os
import shutil
import subprocess
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
from support.helpers import build_python_command, run_python

import slrfast
from slrfast._util.parallel import read_cgroup_quotas

OPTIONAL_MODULES = [
    "pandas",
    "polars",
    "pyarrow",
    "duckdb",
    "tqdm",
    "dask",
    "xarray",
    "matplotlib",
    "sklearn",
]


def test_import_does_not_load_scipy_or_optional_modules():
    loaded_modules = run_python("import sys, slrfast; print(*sys.modules)").split()
    assert not set(loaded_modules) & {"scipy", "narwhals", *OPTIONAL_MODULES}


def test_fit_of_arrays_does_not_load_unused_modules():
    code = "import sys, slrfast; slrfast.fit([1, 2, 3], [1, 3, 2]).slope; print(*sys.modules)"
    unused_modules = {
        f"slrfast.{name}" for name in ("_moments", "_prediction", "_report", "_window")
    }
    assert not set(run_python(code).split()) & unused_modules


def test_numpy_input_needs_no_optional_dependency_nor_scipy_stats():
    code = f"""
import sys
sys.modules.update(dict.fromkeys({[*OPTIONAL_MODULES, "scipy.stats"]}))
import slrfast
table = dict(x=[1, 2, 3, 1, 2, 3], y=[1, 3, 2, 2, 4, 9], site=list("aaabbb"))
fit = slrfast.fit("x", "y", by="site", data=table)
str(fit), fit.slope_p, fit.confint("sigma"), slrfast.rolling("x", "y", 3, data=table).slope
print(*fit.slope)
"""
    assert run_python(code) == "0.5 3.5"


def test_unknown_instruction_set_raises():
    command = build_python_command("import slrfast", SLRFAST_ISA="avx9")
    process = subprocess.run(**command, capture_output=True, check=False)
    assert process.returncode
    assert "SLRFAST_ISA" in process.stderr.splitlines()[-1]


def test_import_without_compiled_kernel_reports_the_cause(tmp_path):
    source = Path(slrfast.__file__).parent
    shutil.copytree(source, tmp_path / "slrfast", ignore=shutil.ignore_patterns("*.so", "*.pyd"))
    # Without `site`, an editable install cannot supply its compiled kernel.
    paths = os.pathsep.join([str(tmp_path), str(Path(np.__file__).parents[1])])
    command = build_python_command("import slrfast", PYTHONPATH=paths)
    command["args"].insert(1, "-S")
    process = subprocess.run(**command, capture_output=True, check=False)
    assert "source but not its compiled kernel" in process.stderr.splitlines()[-1]


def test_import_on_an_unsupported_cpu_reports_the_instruction_set():
    code = """
from numpy._core._multiarray_umath import __cpu_features__
from unittest import mock

def find_spec(name):
    return mock.Mock(origin="avx512/core.so") if "._kernel.avx512" in name else None

__cpu_features__["AVX512_SKX"] = False
with mock.patch("importlib.util.find_spec", find_spec):
    import slrfast
"""
    process = subprocess.run(**build_python_command(code), capture_output=True, check=False)
    assert (
        "built only for avx512, which this CPU does not support" in process.stderr.splitlines()[-1]
    )


def test_package_is_marked_as_typed():
    assert files("slrfast").joinpath("py.typed").is_file()


@pytest.mark.parametrize(
    ("module", "dependency", "package"),
    [
        ("plot", "matplotlib", "matplotlib"),
        ("xarray", "xarray", "xarray"),
        ("sklearn", "sklearn", "scikit-learn"),
    ],
)
def test_missing_dependency_error_names_the_pip_package(module, dependency, package):
    command = build_python_command(
        f"import sys; sys.modules['{dependency}'] = None; import slrfast.{module}"
    )
    process = subprocess.run(**command, capture_output=True, check=False)
    assert process.stderr.rstrip().endswith(f"pip install {package}")


def make_cgroup_v1_files(directory, quota):
    return {f"{directory}/cpu.cfs_quota_us": quota, f"{directory}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("membership", "contents", "quotas"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, [2]),
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/", {"cpu.max": "5000 100000"}, [1]),
        ("0::/a/b:c", {"a/cpu.max": "150000 100000", "a/b:c/cpu.max": "400000 50000"}, [2, 8]),
        ("0::/a", {"other/cpu.max": "100000 100000"}, []),
        ("0::/", {"cpu.max": "100000 0"}, []),
        ("3:cpu,cpuacct:/docker/1f\n0::/", make_cgroup_v1_files("cpu", 300_000), [3]),
        (
            "3:cpu:/job",
            make_cgroup_v1_files("cpu", -1) | make_cgroup_v1_files("cpu/job", 250_000),
            [3],
        ),
        (
            "4:cpuset:/job\n3:cpu:/",
            make_cgroup_v1_files("cpu", -1) | make_cgroup_v1_files("cpu/job", 100_000),
            [],
        ),
        (None, {}, []),
    ],
)
def test_cgroup_quotas_are_parsed(tmp_path, membership, contents, quotas):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in contents.items()}
    for name, text in (texts | {"proc/self/cgroup": membership}).items():
        if text is not None:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
    assert list(read_cgroup_quotas(str(tmp_path))) == quotas


PRINT_POOL_SIZES_SCRIPT = """
import os
from slrfast._util import parallel

os.sched_getaffinity = lambda process: range(48)
parallel.read_cgroup_quotas = lambda: {quotas}
print(parallel.get_default_workers(), *(pool._max_workers for pool in parallel._get_pools()))
"""


@pytest.mark.parametrize(
    ("quotas", "python_limit", "openmp_limit", "expected"),
    [
        ([], "default", "", "48 48 4"),
        ([16, 2], "default", "", "2 8 3"),
        ([], "12", "", "12 12 4"),
        ([20], "100", "", "20 20 4"),
        ([20], "default", "3,2", "3 20 4"),
    ],
)
def test_worker_and_pool_sizes_respect_the_minimum_limit(
    quotas, python_limit, openmp_limit, expected
):
    code = PRINT_POOL_SIZES_SCRIPT.format(quotas=quotas)
    assert run_python(code, PYTHON_CPU_COUNT=python_limit, OMP_NUM_THREADS=openmp_limit) == expected
