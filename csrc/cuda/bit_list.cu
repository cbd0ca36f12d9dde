// A bitmap as the list of its set bits, and back.
#include "cuda/patch.h"

namespace gradcomp::cuda {
namespace {

struct Listing {
  const uint32_t* words;
  int64_t count;
  uint64_t* before;  // for each block, the bits that are set in earlier ones
  unsigned* arrived;
  int64_t* listed;

  GRADCOMP_DEVICE Place place() const {
    return Place::in_run(int64_t{blockIdx.x} * kChunk + threadIdx.x * kPatch, kQuad, count);
  }
};

GRADCOMP_DEVICE int bits_in(const Patch<uint32_t>& words) {
  int bits = 0;
  for_patch([&](int i) { bits += __popc(words.at[i]); });
  return bits;
}

__global__ void count_bits(Listing job) {
  const int bits = across_threads(bits_in(load(job.words, job.place())), kThreads, Add{});
  if (threadIdx.x == 0) job.before[blockIdx.x] = bits;
  if (!arrives_last(job.arrived, gridDim.x)) return;
  const uint64_t total = scan_counts(job.before, gridDim.x);
  if (threadIdx.x == 0) *job.listed = total;
}

__global__ void write_positions(Listing job, uint32_t* positions, int64_t room) {
  if (*job.listed > room) return;
  const Place place = job.place();
  const Patch<uint32_t> words = load(job.words, place);
  positions += job.before[blockIdx.x] + scan(bits_in(words)).before;
  for_patch([&](int i) {
    for (uint32_t word = words.at[i]; word; word &= word - 1) {
      *positions++ = static_cast<uint32_t>(place.first + i) * 32 + __ffs(word) - 1;
    }
  });
}

// Also finds where each chunk of words starts in the list.
__global__ void check_positions(const uint32_t* positions, int listed, int64_t count, int* starts,
                                int32_t* status) {
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i < listed && (positions[i] / 32 >= count || (i && positions[i] <= positions[i - 1]))) {
    set_flags<int32_t>(status, kDamaged);
  }
  if (i <= divide_up(count, kChunk)) {
    starts[i] = count_below(listed, i * kChunk, [&](int at) { return positions[at] / 32; });
  }
}

__global__ void fill_words(const uint32_t* positions, const int* starts, uint32_t* words,
                           int64_t count, const int32_t* status) {
  __shared__ uint32_t chunk[kChunk];
  if (*status & kDamaged) return;
  for (int i = threadIdx.x; i < kChunk; i += kThreads) chunk[i] = 0;
  __syncthreads();
  for (int i = starts[blockIdx.x] + threadIdx.x; i < starts[blockIdx.x + 1]; i += kThreads) {
    atomicOr(&chunk[positions[i] / 32 % kChunk], 1u << positions[i] % 32);
  }
  __syncthreads();
  const int64_t first = int64_t{blockIdx.x} * kChunk;
  for (int i = threadIdx.x; i < kChunk && first + i < count; i += kThreads)
    words[first + i] = chunk[i];
}

}  // namespace

void list_bits(const int32_t* words, int64_t count, uint32_t* positions, int64_t room,
               int64_t* listed, const Stream& stream) {
  const int64_t blocks = larger<int64_t>(1, divide_up(count, kChunk));
  Listing job{reinterpret_cast<const uint32_t*>(words), count, nullptr, nullptr, listed};
  Workspace workspace;
  workspace.room(job.before, blocks);
  workspace.zeros(job.arrived, 1);
  workspace.commit(stream);
  launch(stream, count_bits, blocks, job);
  launch(stream, write_positions, blocks, job, positions, room);
}

void set_bits(const uint32_t* positions, int64_t listed, int32_t* words, int64_t count,
              int32_t* status, const Stream& stream) {
  const int64_t chunks = divide_up(count, kChunk);
  int* starts;
  Workspace workspace;
  workspace.room(starts, chunks + 1);
  workspace.commit(stream);
  launch(stream, check_positions, divide_up(larger(listed, chunks + 1), kThreads), positions,
         static_cast<int>(listed), count, starts, status);
  launch(stream, fill_words, chunks, positions, starts, reinterpret_cast<uint32_t*>(words), count,
         status);
}

}  // namespace gradcomp::cuda
