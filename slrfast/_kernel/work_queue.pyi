from typing_extensions import disjoint_base

@disjoint_base
class WorkQueue:
    def __init__(self, n_units: int, threads: int, min_units: int, max_units: int) -> None: ...
    def cancel(self) -> None: ...

__test__: dict[str, str]  # added by Cython
