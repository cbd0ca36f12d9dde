// gradcomp._cuda. Its kernels keep the GIL, since they only queue work, and allocate through torch.
#include <pybind11/pybind11.h>

#include "binding.h"
#include "cuda/kernels.h"

namespace py = pybind11;

namespace gradcomp {
namespace {

struct OnStream {
  Address stream;
  py::function allocate;  // gives a tensor of so many bytes

  // Once the tensor is let go, torch lends its memory only to later work on the same stream.
  cuda::Stream holding(py::object& tensor) const {
    return {pointer(stream), [this, &tensor](size_t bytes) {
              tensor = allocate(bytes);
              return pointer(tensor.attr("data_ptr")().cast<Address>());
            }};
  }
};

}  // namespace
}  // namespace gradcomp

PYBIND11_MODULE(_cuda, module) {
  using namespace gradcomp;
  py::module_::import("gradcomp._native");  // for Table and Packing

  py::class_<OnStream> methods(module, "Kernels", py::module_local());
  methods.def(py::init<Address, py::function>());
#define GRADCOMP_BIND(name, ...)                                                         \
  methods.def(#name, method_for<OnStream>(static_cast<void (*)(__VA_ARGS__)>(nullptr),   \
                                          [](const OnStream& on, auto&&... given) {      \
                                            py::object workspace;                        \
                                            cuda::name(given..., on.holding(workspace)); \
                                          }));
  GRADCOMP_KERNELS(GRADCOMP_BIND)

  module.def("obstacle", &cuda::obstacle);
}
