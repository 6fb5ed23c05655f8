"""Fail if GCC did not vectorize a loop of src/ whose `for` line ends in `# vectorized`.

    python .ci/check_vectorization.py BUILD_DIRECTORY

The directory must be built with the Meson option vectorization_report. A loop in an inline function
is compiled once per call, and every copy must be vectorized, for AVX2 and AVX-512 if built.
"""

import argparse
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

SOURCE_DIRECTORY = Path(__file__).resolve().parent.parent / "src"
MARKED_LOOP = re.compile(r"\s*for .*# vectorized")
# Cython precedes the C code of each statement with a comment that starts with its position.
POSITION_COMMENT = re.compile(r'\s*/\* "(.+)":(\d+)')
OUTCOME_PATTERN = re.compile(
    r"(?m)^\S+\.c:(\d+):\d+: (optimized: loop vectorized|missed: couldn't vectorize loop)"
)

# A Position is (path relative to SOURCE_DIRECTORY, line number).
type Position = tuple[str, int]


def find_marked_loops(source_directory: Path) -> Iterator[Position]:
    for path in sorted(source_directory.glob("*/*.p??")):
        for line_number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
            if MARKED_LOOP.fullmatch(line):
                yield path.relative_to(source_directory).as_posix(), line_number


def map_loops_to_source(c_path: Path) -> dict[int, Position]:
    """Return the source position of each `for` loop in `c_path`, by its C line number."""
    positions, position = {}, ("", 0)
    for line_number, line in enumerate(c_path.read_text(encoding="utf-8").splitlines(), 1):
        if match := POSITION_COMMENT.match(line):
            position = "/".join(Path(match[1]).parts[-2:]), int(match[2])
        elif line.lstrip().startswith("for ("):
            positions[line_number] = position
    return positions


def read_outcomes(set_directory: Path) -> dict[Position, list[bool]]:
    """Return whether each compiled copy of each loop was vectorized, for one instruction set."""
    outcomes = defaultdict(list)
    for report_path in set_directory.glob("*.p/*.vect"):
        module_name = report_path.parent.name.split(".")[0]
        positions = map_loops_to_source(set_directory.parent / f"{module_name}.c")
        for line_number, outcome in OUTCOME_PATTERN.findall(
            report_path.read_text(encoding="utf-8")
        ):
            if position := positions.get(int(line_number)):
                outcomes[position].append(outcome.startswith("optimized"))
    return outcomes


def find_failures(loops: list[Position], set_directory: Path) -> Iterator[str]:
    outcomes = read_outcomes(set_directory)
    for path, line_number in loops:
        prefix = f"src/{path}:{line_number}: {set_directory.name}:"
        if not (copy_outcomes := outcomes.get((path, line_number))):
            yield f"{prefix} the loop is not in the report; it may have been unrolled"
        elif not all(copy_outcomes):
            scalar_count = copy_outcomes.count(False)
            yield f"{prefix} the loop is scalar in {scalar_count} of its compiled copies"


def list_instruction_sets(build_directory: Path) -> list[str]:
    """Return the sets that build.ninja reports on. Other subdirectories may be out of date."""
    ninja_text = (build_directory / "build.ninja").read_text(encoding="utf-8")
    pattern = r"(?m)^build (\w+)/.*\n(?: .*\n)*? ARGS = .*-fdump-tree-vect"
    return sorted(set(re.findall(pattern, ninja_text)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("build_directory", type=Path)
    build_directory = parser.parse_args().build_directory
    if not (instruction_sets := list_instruction_sets(build_directory)):
        parser.error(
            "build_directory must be built by GCC with -Dvectorization_report=true, for avx2 or "
            f"avx512; got {build_directory}"
        )
    loops = list(find_marked_loops(SOURCE_DIRECTORY))
    failures = [
        failure
        for name in instruction_sets
        for failure in find_failures(loops, build_directory / name)
    ]
    print(
        *failures or [f"{len(loops)} loops are vectorized for {', '.join(instruction_sets)}."],
        sep="\n",
    )
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
