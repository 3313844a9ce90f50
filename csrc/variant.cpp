// The kernels for one instruction set. This file is compiled once for each, with REGROW_VARIANT as its name.
#include "convolution/convolve.h"
#include "few_rows/backward.h"

namespace regrow {

const Variant REGROW_VARIANT = {kNr * sizeof(float), kExpands, linear,    few_rows_forward,
                                few_rows_backward,   convolve, all_finite};

}  // namespace regrow
