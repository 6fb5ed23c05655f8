# The C interface of src/block/block.pyx.

from block.tile cimport Tile
from core.state cimport Lanes, State


cdef void reduce_interleaved(
    const Tile* tile, const double* row_counts, double max_cancellation, Lanes* out
) noexcept nogil
cdef State reduce_block(Tile* tile, Py_ssize_t count, const State* previous) noexcept nogil
