cmake_minimum_required(VERSION 3.18)
project(gradcomp LANGUAGES CXX)

option(GRADCOMP_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP)

add_library(settings INTERFACE)
target_include_directories(settings INTERFACE csrc)
# Contraction would round differently from torch. Kernels read floats as integer keys.
target_compile_options(settings INTERFACE -Wall -Wextra -ffp-contract=off -fno-strict-aliasing
                                          -fno-math-errno)
if(GRADCOMP_WERROR)
  target_compile_options(settings INTERFACE -Werror)
endif()
if(OpenMP_CXX_FOUND)
  target_link_libraries(settings INTERFACE OpenMP::OpenMP_CXX)
endif()

pybind11_add_module(_native NO_EXTRAS csrc/bindings.cpp)
target_link_libraries(_native PRIVATE settings)

file(GLOB kernel_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)

function(add_instruction_set name)
  add_library(${name} OBJECT ${kernel_sources})
  target_compile_definitions(${name} PRIVATE GRADCOMP_ISA=${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(${name} PRIVATE settings)
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_instruction_set(avx2 -mavx2 -mf16c)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c)
  target_compile_definitions(_native PRIVATE GRADCOMP_X86)
endif()
