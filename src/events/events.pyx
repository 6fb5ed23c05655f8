"""In-place updates of keyed states, from single events and small batches."""

from functools import wraps
from threading import RLock

import numpy

cdef object empty = numpy.empty, ndarray = numpy.ndarray, NATIVE_DOUBLE = numpy.dtype(float)

include "arguments.pxi"
include "key_index.pxi"
include "windows.pxi"
include "table.pxi"
include "accumulator.pxi"
