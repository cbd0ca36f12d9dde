// The CPU's decoders under the sanitizers, as one more instruction set.
#include <pybind11/pybind11.h>

#include "cpu/kernels.h"

PYBIND11_MODULE(_sanitized, module) {
  using namespace gradcomp;
  module.def("with_decoders", [](Kernels kernels) {
    kernels.scatter_mean = sanitized::scatter_mean;
    kernels.add_entries = sanitized::add_entries;
    kernels.unpack_indices = sanitized::unpack_indices;
    kernels.unpack_mean = sanitized::unpack_mean;
    kernels.set_bits = sanitized::set_bits;
    kernels.shorten = sanitized::shorten;
    kernels.restore = sanitized::restore;
    kernels.reconstruct = sanitized::reconstruct;
    kernels.unflatten = sanitized::unflatten;
    return kernels;
  });
}
