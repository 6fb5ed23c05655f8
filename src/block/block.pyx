"""The reduction of one block of rows to a state."""

include "inner_loop.pxi"
include "weights.pxi"
include "reduce.pxi"
