# The inner loop sums the rows of a tile about a provisional line in each of its LANES columns.

from libc.math cimport INFINITY, NAN, fma
from libc.stdint cimport int64_t, uint64_t

from block.tile cimport (
    COUNT, DX, DX_DX, DX_E, E, E_E, MIN_FACTOR, MIN_PRODUCT, N_SUMS, W, LaneLines, LaneSums, Tile,
    WeightProducts, compute_deviations, get_line, set_line,
)
from core.double_double cimport DoubleDouble, from_bits, make_dd, select, to_bits, to_flag
from core.memory cimport ceil_divide
from core.state cimport LANES, is_usable
from core.vector cimport VECTOR_WIDTH
from input.layout cimport WEIGHT, X, Y, ColumnValues

cdef enum:
    # Rows are summed in subtotals of SUBTOTAL_ROWS, which limits the accumulated rounding error.
    SUBTOTAL_ROWS = 16
    # REGISTER_LANES lanes are summed at a time. Only AVX-512 has the registers for the sums and
    # lines of 16 lanes. With 4 lanes, each sum takes one AVX2 register, or two of the 32 NEON
    # registers.
    REGISTER_LANES = 4 + 12 * (VECTOR_WIDTH // 8)


cdef struct LoopOptions:
    # Each call passes constant flags, so that each combination compiles to a branch-free loop.
    bint is_weighted
    bint has_x_lo
    bint has_y_lo
    bint is_contiguous  # All strides are LANES. The compiler prefetches only at a constant stride.


# ONE is a variable, so that the compiler does not simplify fma(a, ONE, b) to a + b. The fma runs on
# the multiplier units, which would be idle while the adders limit the throughput.
cdef double ONE = 1


cdef inline void clear_products(WeightProducts* products) noexcept nogil:
    cdef Py_ssize_t lane
    for lane in range(LANES):
        products.mantissa[lane], products.exponent[lane] = 1, 0


cdef inline void multiply_lane(
    WeightProducts* products, Py_ssize_t lane, double factor
) noexcept nogil:
    """Multiply one lane's product by `factor`. Zero, underflow or overflow sets it to NaN."""
    cdef double product = products.mantissa[lane] * factor
    cdef uint64_t bits = to_bits(product)
    cdef double mantissa = from_bits(bits & ((<uint64_t>1 << 52) - 1) | to_bits(1))
    cdef bint in_range = (product > MIN_PRODUCT) & (product < INFINITY)
    products.exponent[lane] += <int64_t>(bits >> 52) - 1023
    products.mantissa[lane] = select(in_range, mantissa, NAN)


cdef inline bint add_subtotal(
    const Tile* tile, const LaneLines* lines, LaneSums* sums, Py_ssize_t first_row,
    Py_ssize_t first_lane, LoopOptions options, bint is_masked,
) noexcept nogil:
    """Add up to SUBTOTAL_ROWS rows of REGISTER_LANES lanes to `sums`, and return True.

    Unless `is_masked`, return False and leave `sums` unchanged if any of the rows may be unusable.
    """
    # The lines and sums are locals, which can stay in registers.
    cdef LaneLines local_lines
    cdef double partial[N_SUMS][LANES]
    cdef double product[LANES]
    cdef Py_ssize_t row, lane, x_index, y_index
    cdef Py_ssize_t stop_row = min(first_row + SUBTOTAL_ROWS, tile.n_rows)
    cdef Py_ssize_t x_stride = <Py_ssize_t>LANES if options.is_contiguous else tile.strides[X]
    cdef Py_ssize_t y_stride = <Py_ssize_t>LANES if options.is_contiguous else tile.strides[Y]
    cdef Py_ssize_t w_stride = <Py_ssize_t>LANES if options.is_contiguous else tile.strides[WEIGHT]
    cdef ColumnValues xs = tile.columns[X], ys = tile.columns[Y]
    cdef const double* ws = tile.columns[WEIGHT].hi
    cdef double w = 1, one = ONE, dx, e, w_dx, w_e, row_count = stop_row - first_row
    cdef DoubleDouble x, y, dx_e
    cdef bint usable, is_weighted = options.is_weighted
    cdef uint64_t any_unusable = 0
    for lane in range(REGISTER_LANES):
        set_line(&local_lines, lane, get_line(lines, first_lane + lane))
        product[lane] = 1
        partial[COUNT][lane] = partial[W][lane] = partial[DX][lane] = partial[E][lane] = 0
        partial[DX_DX][lane] = partial[DX_E][lane] = partial[E_E][lane] = 0
    for row in range(first_row, stop_row):
        for lane in range(REGISTER_LANES):  # vectorized
            x_index = row * x_stride + first_lane + lane
            y_index = row * y_stride + first_lane + lane
            x = make_dd(xs.hi[x_index], xs.lo[x_index] if options.has_x_lo else 0)
            y = make_dd(ys.hi[y_index], ys.lo[y_index] if options.has_y_lo else 0)
            if is_weighted:
                w = ws[row * w_stride + first_lane + lane]
            usable = is_usable(x.hi, y.hi, w) if is_masked else True
            dx_e = compute_deviations(
                get_line(&local_lines, lane), x, y, options.has_x_lo, options.has_y_lo, one
            )
            w_dx = dx = select(usable, dx_e.hi, 0)
            w_e = e = select(usable, dx_e.lo, 0)
            if is_weighted:
                product[lane] *= select(w < MIN_FACTOR, 0, select(usable, w, 1))
                w = select(usable, w, 0)
                partial[W][lane] += w
                w_dx, w_e = w * dx, w * e
            if is_masked:
                partial[COUNT][lane] = fma(select(usable, 1, 0), one, partial[COUNT][lane])
            partial[DX][lane] = fma(dx, w if is_weighted else one, partial[DX][lane])
            partial[E][lane] = fma(e, w if is_weighted else one, partial[E][lane])
            partial[DX_DX][lane] = fma(w_dx, dx, partial[DX_DX][lane])
            partial[DX_E][lane] = fma(w_dx, e, partial[DX_E][lane])
            partial[E_E][lane] = fma(w_e, e, partial[E_E][lane])
    if not is_masked:
        # A NaN in any column makes Σw·e NaN. A weight of zero or less makes the product zero, or
        # NaN after an overflow.
        for lane in range(REGISTER_LANES):  # vectorized
            any_unusable |= to_flag(not is_usable(partial[E][lane], 0, product[lane]))
        if any_unusable:
            return False
    for lane in range(REGISTER_LANES):  # vectorized
        sums.values[COUNT][first_lane + lane] += partial[COUNT][lane] if is_masked else row_count
        sums.values[DX][first_lane + lane] += partial[DX][lane]
        sums.values[E][first_lane + lane] += partial[E][lane]
        sums.values[DX_DX][first_lane + lane] += partial[DX_DX][lane]
        sums.values[DX_E][first_lane + lane] += partial[DX_E][lane]
        sums.values[E_E][first_lane + lane] += partial[E_E][lane]
        if is_weighted:
            sums.values[W][first_lane + lane] += partial[W][lane]
            multiply_lane(&sums.weights, first_lane + lane, product[lane])
    return True


cdef inline void sum_rows_inline(
    const Tile* tile, const LaneLines* lines, LaneSums* sums, LoopOptions options
) noexcept nogil:
    """Add `tile` to `sums`, switching to the masked loop once a row may be unusable.

    The masked and unmasked loops give bit-identical sums for usable rows.
    """
    cdef Py_ssize_t subtotal, lane_group, row, lane
    # A short tile is often padded with NaN, so the unmasked loop would usually fail on it.
    cdef bint is_masked = tile.n_rows < SUBTOTAL_ROWS
    for subtotal in range(ceil_divide(tile.n_rows, SUBTOTAL_ROWS)):
        for lane_group in range(LANES // REGISTER_LANES):
            row, lane = subtotal * SUBTOTAL_ROWS, lane_group * REGISTER_LANES
            is_masked = is_masked or not add_subtotal(tile, lines, sums, row, lane, options, False)
            if is_masked:
                add_subtotal(tile, lines, sums, row, lane, options, True)


cdef inline void dispatch_lo_components(
    const Tile* tile, const LaneLines* lines, LaneSums* sums, bint is_weighted
) noexcept nogil:
    cdef bint has_x_lo = tile.columns[X].lo != NULL, has_y_lo = tile.columns[Y].lo != NULL
    if has_x_lo and has_y_lo:
        sum_rows_inline(tile, lines, sums, LoopOptions(is_weighted, True, True, False))
    elif has_x_lo:
        sum_rows_inline(tile, lines, sums, LoopOptions(is_weighted, True, False, False))
    elif has_y_lo:
        sum_rows_inline(tile, lines, sums, LoopOptions(is_weighted, False, True, False))
    elif (
        tile.strides[X] == tile.strides[Y] == LANES
        and (tile.strides[WEIGHT] == LANES or not is_weighted)
    ):
        sum_rows_inline(tile, lines, sums, LoopOptions(is_weighted, False, False, True))
    else:
        sum_rows_inline(tile, lines, sums, LoopOptions(is_weighted, False, False, False))


cdef void sum_rows(const Tile* tile, const LaneLines* lines, LaneSums* sums) noexcept nogil:
    """Add the tile to `sums`, dispatching to a branch-free loop for each combination of flags."""
    if tile.columns[WEIGHT].hi != NULL:
        dispatch_lo_components(tile, lines, sums, True)
    else:
        dispatch_lo_components(tile, lines, sums, False)


cdef inline void clear_sums(LaneSums* sums) noexcept nogil:
    cdef Py_ssize_t lane, k
    clear_products(&sums.weights)
    for k in range(N_SUMS):
        for lane in range(LANES):
            sums.values[k][lane] = 0
