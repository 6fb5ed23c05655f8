# These functions compute Σlog w and the number of rows of zero weight.

from libc.math cimport INFINITY, M_LN2, log
from libc.stdint cimport uint64_t

from block.tile cimport Tile, WeightProducts
from core.double_double cimport select, to_flag
from core.state cimport LANES, Lanes, State, get_lane, is_usable, set_lane
from input.layout cimport WEIGHT, X, Y


cdef void recount_weights(
    const Tile* tile, WeightProducts* products, double* zero_weight_counts
) noexcept nogil:
    """Multiply the weights into `products` one at a time, for extreme, zero or negative weights.

    `zero_weight_counts`, of shape (LANES,), is incremented for each zero weight, and becomes
    infinite for a negative one.
    """
    cdef WeightProducts local_products = products[0]
    cdef const double* x = tile.columns[X].hi
    cdef const double* y = tile.columns[Y].hi
    cdef const double* w = tile.columns[WEIGHT].hi
    cdef Py_ssize_t row, lane
    cdef double factor
    for row in range(tile.n_rows):
        for lane in range(LANES):  # vectorized
            factor = select(is_usable(x[lane], y[lane], w[lane]), w[lane], 1)
            # Multiplying by 2⁶⁴ converts a subnormal `factor` to a normal number.
            multiply_lane(&local_products, lane, factor * 2.0 ** 64)
            local_products.exponent[lane] -= 64
        for lane in range(LANES):
            zero_weight_counts[lane] += select(w[lane] <= 0, select(w[lane] < 0, INFINITY, 1), 0)
        x, y, w = x + tile.strides[X], y + tile.strides[Y], w + tile.strides[WEIGHT]
    products[0] = local_products


cdef void finalize_weights(
    const Tile* tile, const Tile* tail, bint is_pooled, WeightProducts* products, Lanes* out
) noexcept nogil:
    """Set log_weight of each state, and subtract its rows of zero weight from n_missing."""
    cdef double zero_weight_counts[LANES]
    cdef uint64_t any_failed = 0
    cdef Py_ssize_t lane
    cdef State state
    for lane in range(LANES):
        zero_weight_counts[lane] = 0
        any_failed |= to_flag(products.mantissa[lane] != products.mantissa[lane])
    if any_failed:
        clear_products(products)
        recount_weights(tile, products, zero_weight_counts)
        if tail != NULL:
            recount_weights(tail, products, zero_weight_counts)
    for lane in range(1, LANES if is_pooled else 1):
        zero_weight_counts[0] += zero_weight_counts[lane]
        products.mantissa[0] *= products.mantissa[lane]
        products.exponent[0] += products.exponent[lane]
    for lane in range(1 if is_pooled else LANES):
        state = get_lane(out, lane)
        state.n_missing -= zero_weight_counts[lane]
        state.log_weight.hi = log(products.mantissa[lane]) + M_LN2 * products.exponent[lane]
        set_lane(out, lane, state)
