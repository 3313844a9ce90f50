// The dense kernels for one instruction set. This file is compiled once for each.
#include "dense/adam.h"
#include "dense/attention.h"
#include "dense/rows.h"

namespace regrow::dense {

const Variant REGROW_VARIANT = {attend, add_norm, add_norm_backward, activate, adam};

}  // namespace regrow::dense
