// The time of a random draw on one core, beside Philox4x32 and a copy of a float from main memory.
//
// c++ -O3 -march=native -Icsrc benchmarks/generator.cpp -o build/generator && build/generator
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <vector>

#include "common/random.h"

namespace {

constexpr uint32_t kDraws = 1 << 25, kBatch = 1024;  // a batch stays in the first cache

// Plain loops over a batch, which the compiler vectorises.
__attribute__((noinline)) void ours(uint32_t first, uint32_t* out) {
  const auto key = gradcomp::random_key(1, 2);
  for (uint32_t i = 0; i < kBatch; ++i) out[i] = gradcomp::draw(key, first + i);
}

template <int kRounds>
__attribute__((noinline)) void philox(uint32_t first, uint32_t* out) {
  constexpr uint32_t kCalls = kBatch / 4;
  for (uint32_t i = 0; i < kCalls; ++i) {
    uint32_t a = first + i, b = 0, c = 0, d = 0;
#pragma GCC unroll 10
    for (uint32_t round = 0; round < kRounds; ++round) {
      const uint64_t left = uint64_t{0xd2511f53} * a, right = uint64_t{0xcd9e8d57} * c;
      a = (right >> 32) ^ b ^ (1 + round * 0x9e3779b9);
      c = (left >> 32) ^ d ^ (2 + round * 0xbb67ae85);
      b = right;
      d = left;
    }
    out[i] = a, out[kCalls + i] = b, out[2 * kCalls + i] = c, out[3 * kCalls + i] = d;
  }
}

template <class Work>
void report(const char* name, Work work) {
  std::vector<double> times;
  for (int repeat = 0; repeat < 9; ++repeat) {
    const auto start = std::chrono::steady_clock::now();
    for (uint32_t first = 0; first < kDraws; first += kBatch) {
      work(first);
      asm volatile("" ::: "memory");
    }
    const std::chrono::duration<double, std::nano> taken = std::chrono::steady_clock::now() - start;
    times.push_back(taken.count() / kDraws);
  }
  std::sort(times.begin(), times.end());
  std::printf("| %s | %.3f |\n", name, times[times.size() / 2]);
}

alignas(64) uint32_t batch[kBatch];
std::vector<float> source(kDraws, 1), target(kDraws);

}  // namespace

int main() {
  std::printf("| Work | ns an element |\n|---|---|\n");
  report("gradcomp", [](uint32_t first) {
    ours(first, batch);
    asm volatile("" ::"r"(batch));
  });
  report("Philox4x32, 7 rounds", [](uint32_t first) { philox<7>(first, batch); });
  report("Philox4x32, 10 rounds", [](uint32_t first) { philox<10>(first, batch); });
  report("A copy of a float", [](uint32_t first) {
    std::memcpy(&target[first], &source[first], kBatch * sizeof(float));
  });
}
