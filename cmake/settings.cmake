# What every build of csrc/ shares.
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

add_library(settings INTERFACE)
target_include_directories(settings INTERFACE ${CMAKE_CURRENT_LIST_DIR}/../csrc)
# Contraction would round differently from torch. Kernels read floats as integer keys.
target_compile_options(settings INTERFACE -Wall -Wextra -ffp-contract=off -fno-strict-aliasing
                                          -fno-math-errno)
if(GRADCOMP_WERROR)
  target_compile_options(settings INTERFACE -Werror)
endif()
