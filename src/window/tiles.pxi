# This file copies a panel into tiles, in the order in which the scan reads it.

from libc.string cimport memcpy

from core.memory cimport BLOCK, interleave_lanes
from core.state cimport LANES
from slrfast._kernel.input cimport collect_value_flags


def copy_to_tiles(
    const double[:, :] source, double[:, :, ::1] tiles, Py_ssize_t first, Py_ssize_t stop
):
    """Copy rows `first` to `stop` of `source`, and return the flags of collect_value_flags.

    `source` has shape (n_series, n_rows), and one of its strides is 8 bytes. `tiles` has shape
    (ceil(n_series / LANES), n_rows, LANES). Its padding lanes repeat the last series.
    """
    cdef Py_ssize_t n_series = source.shape[0], tile, lane, series, row, n_rows, start
    cdef Py_ssize_t row_stride = source.strides[1] // 8
    # `batch_rows` sets the loop order, so that `source` is read sequentially in either layout.
    cdef Py_ssize_t batch_rows = stop - first if row_stride == 1 else 8
    cdef const double* sources[LANES]
    cdef double* out
    cdef int flags = 0
    with nogil:
        while first < stop:
            for tile in range(tiles.shape[0]):
                start = first
                while start < min(first + batch_rows, stop):
                    n_rows = min(min(first + batch_rows, stop) - start, BLOCK // LANES)
                    out = &tiles[tile, start, 0]
                    if row_stride == 1:
                        for lane in range(LANES):
                            sources[lane] = &source[min(tile * LANES + lane, n_series - 1), start]
                        interleave_lanes(sources, n_rows, out)
                    elif (tile + 1) * LANES <= n_series:
                        for row in range(n_rows):
                            memcpy(out + row * LANES, &source[tile * LANES, start + row], LANES * 8)
                    else:
                        for row in range(n_rows):
                            for lane in range(LANES):
                                series = min(tile * LANES + lane, n_series - 1)
                                out[row * LANES + lane] = source[series, start + row]
                    flags |= collect_value_flags(out, n_rows * LANES, True)
                    start += n_rows
            first += batch_rows
    return flags
