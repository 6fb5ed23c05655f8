# These functions count rows in a 2-D histogram, for plots.
#
# A value v is in cell floor(v * cell_scale) modulo GRID, so the grid holds any GRID consecutive
# cells on each axis. As the range of the rows grows, the grid is only coarsened, never shifted.

from libc.math cimport INFINITY, NAN, floor
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from core.double_double cimport from_bits, select, to_bits
from core.memory cimport BLOCK
from core.state cimport LANES, is_usable, sum_lanes
from input.layout cimport WEIGHT, X, Y, ColumnBuffer, Layout
from slrfast._kernel.core cimport allocate_scratch, get_aligned_pointer
from slrfast._kernel.input cimport Rows, load_rows

cdef enum:
    GRID = 512
    GRID_STRIDE = GRID + 24  # A power-of-two stride would cause cache set conflicts.

GRID_SHAPE = (GRID, GRID_STRIDE)


cdef struct GridScale:
    double x_factor
    double x_scale
    double y_scale


cdef struct GridBounds:
    double bounds[4][LANES]  # `bounds` holds min x, max x, min y and max y for each lane.
    double n[LANES]


cdef inline uint64_t to_cell_index(double scaled) noexcept nogil:
    # Adding 1.5·2⁵² puts the integer in the low bits. AVX2 has no conversion to int64.
    return to_bits(floor(scaled) + 1.5 * 2.0 ** 52) & (GRID - 1)


cdef inline bint is_within_grid(const double* bounds, double cell_scale) noexcept nogil:
    cdef double low = floor(bounds[0] * cell_scale), high = floor(bounds[1] * cell_scale)
    if bounds[1] < bounds[0]:  # The bounds are inverted until the first row is added.
        return True
    return high - low < GRID and -low <= 2.0 ** 49 and high < 2.0 ** 49


cdef inline void widen_bounds(double* low, double* high, double value) noexcept nogil:
    """Widen [low, high] to include `value`. NaN changes neither bound."""
    low[0] = select(value < low[0], value, low[0])
    high[0] = select(value > high[0], value, high[0])


cdef inline uint64_t find_row_cell(
    double x, double y, double weight, GridScale scale, GridBounds* lane_bounds, Py_ssize_t lane
) noexcept nogil:
    """Return the row's flat cell index, or that of a padding cell if the row is unusable."""
    cdef bint is_row_usable = is_usable(x, y, weight)
    cdef bint is_invalid = (weight < 0) | (is_row_usable & (weight == INFINITY))
    x = select(is_row_usable, x * scale.x_factor, NAN)
    y = select(is_invalid, INFINITY, select(is_row_usable, y, NAN))
    widen_bounds(&lane_bounds.bounds[0][lane], &lane_bounds.bounds[1][lane], x)
    widen_bounds(&lane_bounds.bounds[2][lane], &lane_bounds.bounds[3][lane], y)
    lane_bounds.n[lane] += select(is_row_usable, 1, 0)
    cdef uint64_t cell = (
        to_cell_index(y * scale.y_scale) * GRID_STRIDE + to_cell_index(x * scale.x_scale)
    )
    return to_bits(select(is_row_usable, from_bits(cell), from_bits(GRID)))


cdef inline Py_ssize_t find_cells(
    const double** values, Py_ssize_t count, bint is_weighted, GridScale scale, double* bounds,
    uint64_t* cells,
) noexcept nogil:
    """Fill cells[:count], widen bounds[:4], and return the number of usable rows."""
    cdef const double* xs = values[X]
    cdef const double* ys = values[Y]
    cdef const double* ws = values[WEIGHT]
    cdef Py_ssize_t row, lane, index, bound_index
    cdef GridBounds lane_bounds
    for lane in range(LANES):
        lane_bounds.n[lane] = 0
        for bound_index in range(4):
            lane_bounds.bounds[bound_index][lane] = bounds[bound_index]
    for row in range(count // LANES):
        for lane in range(LANES):  # vectorized
            index = row * LANES + lane
            cells[index] = find_row_cell(
                xs[index], ys[index], ws[index] if is_weighted else 1, scale, &lane_bounds, lane
            )
    for index in range(count - count % LANES, count):
        cells[index] = find_row_cell(
            xs[index], ys[index], ws[index] if is_weighted else 1, scale, &lane_bounds, 0
        )
    for lane in range(LANES):
        for bound_index in range(0, 4, 2):
            bounds[bound_index] = min(bounds[bound_index], lane_bounds.bounds[bound_index][lane])
            bounds[bound_index + 1] = max(
                bounds[bound_index + 1], lane_bounds.bounds[bound_index + 1][lane]
            )
    sum_lanes(lane_bounds.n)
    return <Py_ssize_t>lane_bounds.n[0]


def count_cells(
    Rows rows, Py_ssize_t first, Py_ssize_t stop, double x_factor, double x_scale, double y_scale,
    double[::1] bounds, double[::1] required_bounds, int64_t[::1] counts,
):
    """Add rows `first` to `stop` to `counts`, a flattened GRID_SHAPE, while they fit the grid.

    Return the index of the first row not added, and the number of usable rows added. `bounds` has
    min x, max x, min y and max y of the rows added. `required_bounds` must equal it on entry, and
    also covers the block that did not fit. An invalid row makes one of those bounds infinite.
    """
    cdef const Layout* layout = &rows.layout
    cdef GridScale scale = GridScale(x_factor, x_scale, y_scale)
    scratch = allocate_scratch(3 * sizeof(ColumnBuffer))
    cdef ColumnBuffer* buffers = <ColumnBuffer*>get_aligned_pointer(scratch)
    cdef const double* values[3]
    cdef uint64_t cells[BLOCK]
    cdef Py_ssize_t block_size, n_usable, i, total_usable = 0
    cdef int role
    values[WEIGHT] = NULL
    with nogil:
        while first < stop:
            block_size = min(<Py_ssize_t>BLOCK, stop - first)
            for role in range(layout.n_columns):
                values[role] = (
                    load_rows(layout, role, 0, NULL, first, block_size, &buffers[role]).hi
                )
            if layout.n_columns == 3:
                n_usable = find_cells(values, block_size, True, scale, &required_bounds[0], cells)
            else:
                n_usable = find_cells(values, block_size, False, scale, &required_bounds[0], cells)
            if (
                not (
                    is_within_grid(&required_bounds[0], x_scale)
                    and is_within_grid(&required_bounds[2], y_scale)
                )
            ):
                break
            memcpy(&bounds[0], &required_bounds[0], 4 * 8)
            for i in range(block_size):
                counts[cells[i]] += 1
            total_usable += n_usable
            first += block_size
    return first, total_usable
