# This file declares the register width of the instruction set that a module is compiled for.

cdef extern from *:
    # VECTOR_WIDTH is the number of doubles in one register: 2, 4 or 8. meson.build defines it. It
    # may determine the order in which a loop visits independent lanes, but never the order of a
    # lane's operations.
    enum: VECTOR_WIDTH
