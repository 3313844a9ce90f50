// The kernels for one instruction set. This file is compiled once for each, with REGROW_VARIANT as its name.
#include "by_row.h"
#include "by_row_backward.h"
#include "conv.h"
#include "sweep.h"

namespace regrow {

const Variant REGROW_VARIANT = {kTileRows * sizeof(float), kExpands, linear,    by_row,
                                by_row_backward,           convolve, all_finite};

}  // namespace regrow
