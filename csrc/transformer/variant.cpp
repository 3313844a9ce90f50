// The transformer's dense kernels for one instruction set. This file is compiled once for each.
#include "transformer/attention.h"
#include "transformer/rows.h"

namespace regrow::transformer {

const Variant REGROW_VARIANT = {attend, add_norm, add_norm_backward, activate};

}  // namespace regrow::transformer
