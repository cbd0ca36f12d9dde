// gradcomp._native: tables of segments, and the CPU kernels, which run without the GIL.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <utility>

#include "binding.h"
#include "cpu/dispatch.h"

namespace py = pybind11;
using namespace py::literals;

namespace gradcomp {
namespace {

using Addresses = std::vector<Address>;

// A column has one value for each segment, or none at all.
std::unique_ptr<Table> make_table(
    DType dtype, const std::vector<int64_t>& size, const Addresses& gradient,
    const Addresses& momentum, const Addresses& new_momentum, const Addresses& residual,
    const Addresses& new_residual, const std::vector<double>& gain, const std::vector<double>& beta,
    const std::vector<bool>& nesterov, const std::vector<double>& scale,
    const std::vector<int64_t>& keep, const std::vector<uint64_t>& key,
    const std::vector<int64_t>& row, const std::vector<int64_t>& words) {
  auto table = std::make_unique<Table>();
  table->segments.resize(size.size());
  Bucket& bucket =
      table->bucket = {dtype, table->segments.data(), static_cast<int64_t>(size.size()), 0, 0, 0};
  int64_t columns = 0, rows = 0;
  for (size_t i = 0; i < size.size(); ++i) {
    const auto cell = [&](const auto& column, auto otherwise) -> decltype(otherwise) {
      if (column.empty()) return otherwise;
      if (column.size() != size.size()) {
        throw std::invalid_argument("a column needs one value per segment");
      }
      return column[i];
    };
    Segment& segment = table->segments[i];
    segment.gradient = pointer(cell(gradient, Address{}));
    segment.size = size[i];
    segment.offset = std::exchange(bucket.elements, bucket.elements + segment.size);
    segment.momentum = pointer(cell(momentum, Address{}));
    segment.new_momentum = pointer(cell(new_momentum, Address{}));
    segment.residual = pointer(cell(residual, Address{}));
    segment.new_residual = pointer(cell(new_residual, Address{}));
    segment.gain = cell(gain, 1.0);
    segment.beta = cell(beta, 0.0);
    segment.nesterov = cell(nesterov, false);
    segment.scale = cell(scale, 1.0);
    segment.keep = cell(keep, int64_t{});
    segment.first = std::exchange(bucket.entries, bucket.entries + segment.keep);
    segment.key = cell(key, uint64_t{});
    segment.row = std::max<int64_t>(1, cell(row, segment.size));
    segment.rows = divide_up(segment.size, segment.row);
    segment.columns_before = std::exchange(columns, columns + segment.row);
    segment.rows_before = std::exchange(rows, rows + segment.rows);
    segment.words = cell(words, int64_t{});
    segment.words_before = std::exchange(bucket.words, bucket.words + segment.words);
  }
  return table;
}

struct OnThreads {
  const Kernels* kernels;
  int threads;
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
      .def(py::init(&make_table), "dtype"_a, "size"_a, "gradient"_a, "momentum"_a = none,
           "new_momentum"_a = none, "residual"_a = none, "new_residual"_a = none, "gain"_a = none,
           "beta"_a = none, "nesterov"_a = none, "scale"_a = none, "keep"_a = none, "key"_a = none,
           "row"_a = none, "words"_a = none);

  py::enum_<Rule>(module, "Rule")
      .value("ternary", Rule::ternary)
      .value("levels", Rule::levels)
      .value("threshold", Rule::threshold)
      .value("vote", Rule::vote)
      .value("scaled_sign", Rule::scaled_sign)
      .value("two_means", Rule::two_means)
      .value("gaussian", Rule::gaussian)
      .value("tree", Rule::tree)
      .value("float16", Rule::float16)
      .value("bfloat16", Rule::bfloat16);

  py::class_<Packing>(module, "Packing").def(py::init<Rule, int, double, double>());

  py::enum_<Scheme>(module, "Scheme")
      .value("zero_runs", Scheme::zero_runs)
      .value("omega", Scheme::omega)
      .value("repeats", Scheme::repeats);

  py::class_<Kernels>(module, "InstructionSet");
  py::class_<OnThreads> methods(module, "Kernels");
  methods.def(py::init<const Kernels*, int>());
#define GRADCOMP_BIND(name, ...)                                                 \
  methods.def(#name,                                                             \
              method_for<OnThreads>(static_cast<void (*)(__VA_ARGS__)>(nullptr), \
                                    [](const OnThreads& on, auto&&... given) {   \
                                      on.kernels->name(given..., on.threads);    \
                                    }),                                          \
              without_gil);
  GRADCOMP_CPU_KERNELS(GRADCOMP_BIND)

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
