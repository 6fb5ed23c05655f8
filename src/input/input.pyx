"""Columns of any type as doubles, their validation, and scans of delimited text."""

import numpy

cdef object empty = numpy.empty, NATIVE_DOUBLE = numpy.dtype(float)

include "items.pxi"
include "column.pxi"
include "rows.pxi"
include "validation.pxi"
include "text.pxi"
