// A bitmap as the list of its set bits, and back.
#include "cpu/buffer.h"
#include "cpu/kernels.h"

namespace gradcomp::GRADCOMP_ISA {

void list_bits(const int32_t* words, int64_t count, uint32_t* positions, int64_t room,
               int64_t* total, int) {
  *total = room + 1;
  constexpr int kRun = 4096;
  Buffer<int32_t> used(kRun);
  int64_t listed = 0;
  for (int64_t begin = 0; begin < count; begin += kRun) {
    // Finding the words in use first spares the loop below a branch that it could not predict.
    int found = 0;
    for_vectors<kLanes<int32_t>>(begin, smaller(begin + kRun, count), [&](int64_t at, int lanes) {
      const Vec<int32_t> zero{};
      const uint32_t bits = greater_bits<int32_t>(zero, load(words + at, lanes) != zero);
      found += compress(used.data() + found, lane_numbers<int32_t>() + int32_t(at), bits);
    });
    for (int i = 0; i < found; ++i) {
      uint32_t word = words[used[i]];
      do {
        if (listed == room) return;
        positions[listed++] = uint32_t(used[i]) * 32 + __builtin_ctz(word);
      } while (word &= word - 1);
    }
  }
  *total = listed;
}

void set_bits(const uint32_t* positions, int64_t listed, int32_t* words, int64_t count,
              int32_t* status, int) {
  uint32_t disorder = 0;
  for (int64_t i = 1; i < listed; ++i) disorder |= positions[i] <= positions[i - 1];
  if (disorder || (listed && positions[listed - 1] / 32 >= count)) {
    *status |= kDamaged;
    return;
  }
  if (count) std::memset(words, 0, count * sizeof(int32_t));
  for (int64_t i = 0; i < listed; ++i) words[positions[i] / 32] |= 1u << positions[i] % 32;
}

}  // namespace gradcomp::GRADCOMP_ISA
