// The kernels for inference on one instruction set. This file is compiled once for each, with REGROW_VARIANT as its
// name.
#include "inference/transformer.h"

namespace regrow::inference {

const Variant REGROW_VARIANT = {kWidth, kWindow, linear, transform};

}  // namespace regrow::inference
