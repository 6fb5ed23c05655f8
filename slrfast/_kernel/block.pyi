# This module has only a C interface.

# Cython adds these.
__pyx_capi__: dict[str, object]
__test__: dict[str, str]
