"""States of groups of rows, by sorting."""

import numpy

cdef object empty = numpy.empty

include "buffer.pxi"
include "chunks.pxi"
include "keys.pxi"
include "sorting.pxi"
include "buckets.pxi"
include "spans.pxi"
