# The C interface of src/series/series.pyx.

from block.tile cimport TILE
from core.state cimport LANES, State
from input.layout cimport Layout, StridedArray

cdef enum:
    # A panel is a set of series whose rows are loaded together, for long contiguous reads.
    PANEL_TILES = 8
    PANEL = PANEL_TILES * LANES
    PANEL_STRIDE = PANEL + 8  # a power of two would cause cache set conflicts


cdef struct Panel:
    double hi[TILE * PANEL_STRIDE]
    double lo[TILE * PANEL_STRIDE]
    bint has_lo
    char padding[60]


cdef enum LoadStrategy:
    LOAD_BY_ROW  # load one row of all series at a time
    LOAD_BY_SERIES  # load one series at a time
    LOAD_BROADCAST  # load the column once, as all series share it
    LOAD_ZERO_COPY  # the column already has the layout of a tile


cdef struct Plan:
    bint is_interleaved  # each series occupies one lane, instead of being spread over all lanes
    Py_ssize_t span  # the number of rows of a series that one task reduces
    int n_fields  # the number of fields that the states of a single span need


cdef State reduce_range(
    const Layout* layout, Py_ssize_t series, Py_ssize_t start, Py_ssize_t stop
) noexcept nogil
cdef void load_panel_by_row(
    const Layout* layout,
    int role,
    Py_ssize_t first,
    Py_ssize_t n_series,
    Py_ssize_t start,
    Py_ssize_t n_rows,
    Panel* panel,
) noexcept nogil
cdef void load_tile_by_series(
    const Layout* layout,
    int role,
    Py_ssize_t first,
    Py_ssize_t n_series,
    Py_ssize_t start,
    Py_ssize_t n_rows,
    Panel* panel,
) noexcept nogil
cdef void prefetch_panel(
    const StridedArray* values, Py_ssize_t first, Py_ssize_t n_series, Py_ssize_t start,
    Py_ssize_t stop,
) noexcept nogil
cdef LoadStrategy choose_load_strategy(const Layout* layout, int role) noexcept nogil
cdef Plan make_plan(const Layout* layout) noexcept nogil
