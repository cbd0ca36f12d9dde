cmake_minimum_required(VERSION 3.24)
project(gradcomp LANGUAGES CXX)

option(GRADCOMP_WERROR "Treat compiler warnings, and spilled GPU registers, as errors" OFF)

include(cmake/settings.cmake)
find_package(OpenMP)
if(OpenMP_CXX_FOUND)
  target_link_libraries(settings INTERFACE OpenMP::OpenMP_CXX)
endif()

pybind11_add_module(_native NO_EXTRAS csrc/native_module.cpp)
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

include(cmake/cuda.cmake)
