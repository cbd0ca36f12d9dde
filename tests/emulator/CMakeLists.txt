# gradcomp's CUDA module, from the same sources, for the host, and the CPU's decoders. Both are
# sanitized.
cmake_minimum_required(VERSION 3.24)
project(emulator LANGUAGES CXX)

cmake_path(SET root NORMALIZE ${CMAKE_CURRENT_LIST_DIR}/../..)
set(GRADCOMP_WERROR ON)
include(${root}cmake/settings.cmake)

file(GLOB sources CONFIGURE_DEPENDS ${root}csrc/cuda/*.cu)
set(checks -fsanitize=address,alignment,bounds -fno-sanitize-recover=all)
# AddressSanitizer cannot follow the fibres' stacks.
set(options -x c++ ${checks} --param=asan-stack=0 -Wno-unknown-pragmas)
set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${options}")

# Apart from the module, since pybind11 has thread-local variables too.
add_library(kernels SHARED ${sources} scheduler.cpp)
set_target_properties(kernels PROPERTIES CXX_VISIBILITY_PRESET default)
target_include_directories(kernels PRIVATE .)
target_compile_options(kernels PRIVATE -O1 -g1 -fno-semantic-interposition)
target_link_libraries(kernels PRIVATE settings)
target_link_options(kernels PRIVATE ${checks})

pybind11_add_module(_cuda NO_EXTRAS ${root}csrc/cuda_module.cpp)
target_link_libraries(_cuda PRIVATE settings kernels)

set(decoders bit_list entropy flatten indices lowrank scatter_mean unpack_mean)
list(TRANSFORM decoders REPLACE .+ ${root}csrc/cpu/\\0.cpp)
set_source_files_properties(${decoders} PROPERTIES COMPILE_OPTIONS "${checks};-Og;-g1;-march=native")
pybind11_add_module(_sanitized NO_EXTRAS sanitized.cpp ${decoders})
target_compile_definitions(_sanitized PRIVATE GRADCOMP_ISA=sanitized)
target_link_libraries(_sanitized PRIVATE settings)
target_link_options(_sanitized PRIVATE ${checks})
