// Arrays as the Python module takes them: by DLPack, with every size checked so that the kernels need not.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <stdexcept>
#include <string>

#include "kernels.h"

namespace regrow {

namespace nb = nanobind;
using namespace nb::literals;

using Array = nb::ndarray<nb::c_contig, nb::device::cpu>;

template <class AnyArray>
Dtype dtype_of(const AnyArray& array) {
    using Code = nb::dlpack::dtype_code;
    if (array.dtype() == nb::dtype<float>()) return Dtype::float32;
    if (array.dtype() == nb::dlpack::dtype{uint8_t(Code::Bfloat), 16, 1}) return Dtype::bfloat16;
    if (array.dtype() == nb::dlpack::dtype{uint8_t(Code::Float), 16, 1}) return Dtype::float16;
    throw std::invalid_argument("arrays must be float32, bfloat16 or float16");
}

// So many rows, planes or blocks, of so many numbers each.
struct Size {
    int64_t count, each;
};

// The memory of an array of this size, whatever its shape; null for None.
inline void* checked(const char* name, const Array& array, Dtype dtype, Size expected) {
    if (!array.is_valid()) return nullptr;
    const int64_t size = array.size();
    if (dtype_of(array) != dtype || size % expected.each != 0 || size / expected.each != expected.count)
        throw std::invalid_argument(std::string(name) +
                                    " does not have the dtype and size that the other arguments imply");
    return array.data();
}

template <class T>
T* checked(const char* name, const Array& array, int64_t size) {
    if (!array.is_valid()) return nullptr;
    if (array.dtype() != nb::dtype<T>() || int64_t(array.size()) != size)
        throw std::invalid_argument(std::string(name) + " does not have the dtype and size that the others imply");
    return static_cast<T*>(array.data());
}

// An array that had to be converted would be a copy, and what we wrote to it would be lost.
inline auto array(const char* name) { return nb::arg(name).noconvert(); }

}  // namespace regrow
