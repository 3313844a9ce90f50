cmake_minimum_required(VERSION 3.18...3.31)
project(regrow LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR WIN32)
  message(WARNING "regrow's CPU kernels need GCC or Clang. Without them, sparse layers use the slow reference back end.")
  return()
endif()
enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

include_directories(csrc)

# Nothing links to libtorch or to OpenMP: runtime.cpp finds PyTorch's OpenMP when the module is loaded.
nanobind_add_module(_native NOMINSIZE csrc/module.cpp csrc/layer.cpp csrc/index.cpp csrc/base/runtime.cpp
                    csrc/inference/module.cpp csrc/inference/linear.cpp csrc/inference/stack.cpp
                    csrc/dense/module.cpp)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _native LIBRARY DESTINATION regrow/sparse/kernels)

function(add_variant target source name)
  add_library(${target} OBJECT ${source})
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_compile_definitions(${target} PRIVATE REGROW_VARIANT=${name})
  target_compile_options(${target} PRIVATE -Wall -Wextra ${ARGN})
  target_link_libraries(_native PRIVATE ${target})
endfunction()

function(add_training name)
  add_variant(${name} csrc/variant.cpp ${name} -ffp-contract=fast ${ARGN})
  add_variant(dense_${name} csrc/dense/variant.cpp ${name} -ffp-contract=fast -fno-math-errno ${ARGN})
endfunction()

# Without contraction, an int8 layer gives the same bits in every variant.
function(add_inference name)
  add_variant(inference_${name} csrc/inference/variant.cpp ${name} -ffp-contract=off -fno-math-errno ${ARGN})
endfunction()

add_training(portable)
add_inference(portable)
# Ask the compiler: CMAKE_SYSTEM_PROCESSOR names the host when a Mac builds for its other architecture.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" REGROW_X86)
if(REGROW_X86)
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma)
  add_training(avx2 ${AVX2})
  add_inference(avx2 ${AVX2})
  add_training(avx512 ${AVX512})
  add_inference(vnni ${AVX512} -mavx512vnni)
  target_compile_definitions(_native PRIVATE REGROW_X86)
endif()
