"""Rolling, expanding and discounted windows."""

import numpy

cdef object empty = numpy.empty

include "output.pxi"
include "blocks.pxi"
include "tiles.pxi"
include "scan.pxi"
include "slopes.pxi"
include "cores.pxi"
include "short.pxi"
include "rolling.pxi"
include "ewm.pxi"
