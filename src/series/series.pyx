"""States of one series or of an array of series, with fast paths for small input."""

import numpy

cdef object empty = numpy.empty, ndarray = numpy.ndarray, NATIVE_DOUBLE = numpy.dtype(float)

include "spans.pxi"
include "fast_paths.pxi"
