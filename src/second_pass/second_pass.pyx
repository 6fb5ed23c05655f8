"""Passes over the rows after the fit: predictions, residuals, covariances and diagnostics."""

import numpy

cdef object empty = numpy.empty, zeros = numpy.zeros

include "predict.pxi"
include "scale.pxi"
include "residuals.pxi"
include "sandwich.pxi"
include "interleaved.pxi"
include "serial.pxi"
include "time_order.pxi"
include "diagnose.pxi"
include "offsets.pxi"
include "histogram.pxi"
