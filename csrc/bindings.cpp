// Turns lists of addresses into a bucket and calls a kernel on it, without the GIL.
// Addresses are trusted: gradcomp/ops/ checks the tensors behind them.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <stdexcept>

#include "cpu/dispatch.h"

namespace py = pybind11;
using namespace py::literals;

namespace gradcomp {
namespace {

using Address = uintptr_t;
using Addresses = std::vector<Address>;

template <class T = void>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

// A column has one value for each segment, or none at all.
template <class T>
T cell(const std::vector<T>& column, size_t row, size_t rows, T otherwise) {
  if (column.empty()) return otherwise;
  if (column.size() != rows) throw std::invalid_argument("a column needs one value per segment");
  return column[row];
}

class Table {
 public:
  Table(DType dtype, const std::vector<int64_t>& size, const Addresses& gradient,
        const Addresses& momentum, const Addresses& new_momentum, const Addresses& residual,
        const Addresses& new_residual, const std::vector<double>& gain,
        const std::vector<double>& beta, const std::vector<bool>& nesterov,
        const std::vector<double>& scale, const std::vector<int64_t>& keep)
      : segments_(size.size()),
        bucket_{dtype, segments_.data(), static_cast<int64_t>(size.size()), 0, 0} {
    const size_t rows = size.size();
    for (size_t row = 0; row < rows; ++row) {
      Segment& segment = segments_[row];
      segment.gradient = pointer(cell(gradient, row, rows, Address{}));
      segment.size = size[row];
      segment.offset = bucket_.elements;
      segment.momentum = pointer(cell(momentum, row, rows, Address{}));
      segment.new_momentum = pointer(cell(new_momentum, row, rows, Address{}));
      segment.residual = pointer(cell(residual, row, rows, Address{}));
      segment.new_residual = pointer(cell(new_residual, row, rows, Address{}));
      segment.gain = cell(gain, row, rows, 1.0);
      segment.beta = cell(beta, row, rows, 0.0);
      segment.nesterov = cell(nesterov, row, rows, false);
      segment.scale = cell(scale, row, rows, 1.0);
      segment.keep = cell(keep, row, rows, int64_t{});
      segment.first = bucket_.entries;
      bucket_.elements += segment.size;
      bucket_.entries += segment.keep;
    }
  }
  Table(const Table&) = delete;

  const Bucket& bucket() const { return bucket_; }

 private:
  std::vector<Segment> segments_;
  Bucket bucket_;
};

}  // namespace
}  // namespace gradcomp

PYBIND11_MODULE(_native, module) {
  using namespace gradcomp;
  const py::call_guard<py::gil_scoped_release> without_gil;
  const py::tuple none;

  py::enum_<DType>(module, "DType")
      .value("float32", DType::float32)
      .value("float64", DType::float64)
      .value("float16", DType::float16)
      .value("bfloat16", DType::bfloat16);

  py::class_<Table>(module, "Table")
      .def(
          py::init<DType, const std::vector<int64_t>&, const Addresses&, const Addresses&,
                   const Addresses&, const Addresses&, const Addresses&, const std::vector<double>&,
                   const std::vector<double>&, const std::vector<bool>&, const std::vector<double>&,
                   const std::vector<int64_t>&>(),
          "dtype"_a, "size"_a, "gradient"_a, "momentum"_a = none, "new_momentum"_a = none,
          "residual"_a = none, "new_residual"_a = none, "gain"_a = none, "beta"_a = none,
          "nesterov"_a = none, "scale"_a = none, "keep"_a = none);

  py::class_<Kernels>(module, "Kernels")
      .def(
          "select",
          [](const Kernels& kernels, const Table& table, Address payload, bool masking,
             int threads) { kernels.select(table.bucket(), pointer(payload), masking, threads); },
          without_gil)
      .def(
          "scatter_mean",
          [](const Kernels& kernels, const Table& table, Address payloads, int64_t peers,
             double divisor, Address status, int threads) {
            kernels.scatter_mean(table.bucket(), pointer(payloads), peers, divisor,
                                 pointer<int32_t>(status), threads);
          },
          without_gil)
      .def(
          "flatten",
          [](const Kernels& kernels, const Table& table, Address flat, bool masking, int threads) {
            kernels.flatten(table.bucket(), pointer(flat), masking, threads);
          },
          without_gil)
      .def(
          "unflatten",
          [](const Kernels& kernels, const Table& table, Address flat, double divisor,
             Address status, int threads) {
            kernels.unflatten(table.bucket(), pointer(flat), divisor, pointer<int32_t>(status),
                              threads);
          },
          without_gil)
      .def(
          "sum_squares",
          [](const Kernels& kernels, const Table& table, Address sums, int threads) {
            kernels.sum_squares(table.bucket(), pointer<double>(sums), threads);
          },
          without_gil);

  py::dict supported;
  for (const auto& [name, kernels] : supported_kernels()) {
    supported[name.c_str()] = py::cast(kernels, py::return_value_policy::reference);
  }
  module.attr("supported") = supported;
#ifdef _OPENMP
  module.attr("threaded") = true;
#else
  module.attr("threaded") = false;
#endif
}
