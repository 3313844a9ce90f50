// The kernels for one instruction set. This file is compiled once for each, with REGROW_VARIANT as its name.
#include "convolution/convolve.h"
#include "few_rows/backward.h"
#include "few_rows/filled.h"
#include "few_rows/lanes.h"

namespace regrow {

const Variant REGROW_VARIANT = {kNr * sizeof(float), kWidth, kFilledRows, linear,   few_rows_forward,
                                few_rows_backward,   lanes,  filled,      convolve, all_finite};

}  // namespace regrow
