// Which of the compiled instruction sets this processor can run.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "cpu/kernels.h"

namespace gradcomp {

namespace baseline {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}

// Slowest first. The features asked for are those that CMakeLists.txt turns on.
inline std::vector<std::pair<std::string, const Kernels*>> supported_kernels() {
  std::vector<std::pair<std::string, const Kernels*>> found{{"baseline", &baseline::kernels}};
#ifdef GRADCOMP_X86
  // Every processor with AVX2 has F16C, which not all compilers can ask about.
  if (!__builtin_cpu_supports("avx2")) return found;
  found.emplace_back("avx2", &avx2::kernels);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.emplace_back("avx512", &avx512::kernels);
  }
#endif
  return found;
}

}  // namespace gradcomp
