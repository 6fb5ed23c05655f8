"""Results are bitwise identical for any thread count and any instruction set."""

import json

import pytest
from support.helpers import run_python
from support.workloads import build_workloads, hash_workload

from slrfast import _kernel as kernel

PRINT_HASHES_SCRIPT = """
import json, slrfast
from support.workloads import hash_workload, build_workloads
slrfast.show_config()
print(json.dumps({name: hash_workload(name) for name in build_workloads()}))
"""


@pytest.fixture(scope="module")
def single_thread_hashes():
    return {name: hash_workload(name, workers=1) for name in build_workloads()}


@pytest.mark.parametrize("workers", [2, 7])
def test_results_are_independent_of_worker_count(single_thread_hashes, workers):
    assert {
        name: hash_workload(name, workers) for name in build_workloads()
    } == single_thread_hashes


@pytest.mark.parametrize("isa", kernel.list_instruction_sets())
def test_results_are_independent_of_instruction_set(single_thread_hashes, isa):
    config, _, hashes = run_python(PRINT_HASHES_SCRIPT, SLRFAST_ISA=isa).rpartition("\n")
    assert isa in config
    assert json.loads(hashes) == single_thread_hashes
