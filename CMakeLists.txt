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
nanobind_add_module(_native NOMINSIZE csrc/module.cpp csrc/layer.cpp csrc/index.cpp csrc/base/runtime.cpp)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _native LIBRARY DESTINATION regrow/sparse/kernels)

function(add_variant name)
  add_library(${name} OBJECT csrc/variant.cpp)
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_compile_definitions(${name} PRIVATE REGROW_VARIANT=${name})
  target_compile_options(${name} PRIVATE -Wall -Wextra -ffp-contract=fast ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_variant(portable)
# Ask the compiler: CMAKE_SYSTEM_PROCESSOR names the host when a Mac builds for its other architecture.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" REGROW_X86)
if(REGROW_X86)
  add_variant(avx2 -mavx2 -mfma -mf16c)
  add_variant(avx512 -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma)
  target_compile_definitions(_native PRIVATE REGROW_X86)
endif()
