# The module _cuda, which is built if there is an nvcc that works. docs/install.md has the settings.
include(${CMAKE_CURRENT_LIST_DIR}/architectures.cmake)

string(STRIP "$ENV{GRADCOMP_CUDA}" wanted)
if(NOT wanted STREQUAL "" AND NOT wanted)
  return()
endif()

if(NOT DEFINED ENV{CUDACXX})
  find_program(nvcc nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
  if(nvcc)
    file(REAL_PATH ${nvcc} nvcc)  # it looks for its toolkit beside itself
    set(ENV{CUDACXX} ${nvcc})
  endif()
endif()
include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
endif()
if(NOT CMAKE_CUDA_COMPILER OR CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 11.8)
  if(wanted)
    message(FATAL_ERROR "GRADCOMP_CUDA is on, but no nvcc of CUDA 11.8 or later works here")
  endif()
  return()
endif()

execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
cuda_architectures(architectures "$ENV{TORCH_CUDA_ARCH_LIST}" "${known}")
message(STATUS "CUDA architectures: ${architectures}")

file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)
add_library(cuda_kernels STATIC ${cuda_sources})
target_include_directories(cuda_kernels PRIVATE csrc)
target_compile_options(cuda_kernels PRIVATE --fmad=false --threads=2
                                            -Xcompiler=-Wall,-Wextra,-fno-strict-aliasing)
if(GRADCOMP_WERROR)
  target_compile_options(cuda_kernels PRIVATE --Werror=all-warnings -Xcompiler=-Werror -lineinfo
                                              -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
endif()
set_target_properties(cuda_kernels PROPERTIES CUDA_ARCHITECTURES "${architectures}"
                                              CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)

# The CUDA runtime is linked in, and looks for a driver only when it is first called.
pybind11_add_module(_cuda NO_EXTRAS csrc/cuda_module.cpp)
target_link_libraries(_cuda PRIVATE settings cuda_kernels)
