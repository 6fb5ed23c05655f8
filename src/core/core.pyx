"""Arrays of states: merging, discounting, and their statistics."""

import numpy

cdef object empty = numpy.empty

include "memory.pxi"
include "arrays.pxi"
include "merge_by_code.pxi"
include "from_sums.pxi"
include "statistics.pxi"
include "discounts.pxi"
