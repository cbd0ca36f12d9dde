// Runs a grid one block at a time, in an order meant to break kernels: blocks, warps and lanes are
// shuffled, each warp runs as far ahead as barriers let it, and shared memory starts as rubbish.
// GRADCOMP_SKIP_BARRIER=file:line leaves that barrier out. Callers hold Python's lock.
#include <cuda_runtime.h>
#include <link.h>

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "fibre.h"

dim3 threadIdx, blockIdx, gridDim;

namespace emulator {
namespace {

constexpr unsigned kWarp = 32;

enum class Stop { shuffle, warp_barrier, block_barrier, end };

struct Thread {
  Fibre fibre;
  Stop stop;
  Site site;
  uint64_t offered, received;
  int source;
};

std::vector<Thread> threads;
const std::function<void()>* kernel;
std::string skipped;
std::minstd_rand chance;

std::string name(Site site) { return basename(site.file) + (":" + std::to_string(site.line)); }

bool is_skipped(Site site) { return !skipped.empty() && name(site) == skipped; }

uint64_t stop_at(Stop stop, Site site, uint64_t offered = 0, int source = 0) {
  Thread& thread = threads[threadIdx.x];
  thread.stop = stop, thread.site = site, thread.offered = offered, thread.source = source;
  thread.fibre.give_way();
  return thread.received;
}

void run_kernels() {
  for (;;) {
    (*kernel)();
    stop_at(Stop::end, {});
  }
}

std::vector<unsigned> shuffled(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), chance);
  return order;
}

void require_together(const Thread& a, const Thread& b) {
  if (a.stop == b.stop && a.site.line == b.site.line) return;
  throw "threads diverged, to " + name(a.site) + " and " + name(b.site);
}

void run_warp(unsigned first) {
  Thread* const lanes = &threads[first];
  do {
    const unsigned start = chance(), step = chance() | 1;  // odd, so it visits every lane
    for (unsigned i = 0; i < kWarp; ++i) {
      threadIdx.x = first + (start + i * step) % kWarp;
      threads[threadIdx.x].fibre.resume(run_kernels);
    }
    for (unsigned i = 0; i < kWarp; ++i) {
      require_together(lanes[0], lanes[i]);
      lanes[i].received = lanes[lanes[i].source].offered;
    }
  } while (lanes->stop < Stop::block_barrier);
}

void run_block(unsigned size) {
  do {
    for (unsigned warp : shuffled(size / kWarp)) run_warp(warp * kWarp);
    uint64_t votes = 0;
    for (unsigned i = 0; i < size; ++i) {
      require_together(threads[0], threads[i]);
      votes |= threads[i].offered;
    }
    for (unsigned i = 0; i < size; ++i) threads[i].received = votes;
  } while (threads[0].stop != Stop::end);
}

// This library's thread-local block.
std::pair<char*, size_t> shared_memory() {
  static thread_local char inside;
  std::pair<char*, size_t> found{&inside, 0};
  const auto visit = [](dl_phdr_info* library, size_t, void* data) {
    auto& range = *static_cast<decltype(found)*>(data);
    char* const start = static_cast<char*>(library->dlpi_tls_data);
    for (auto* part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; ++part) {
      if (part->p_type == PT_TLS && start <= range.first && range.first < start + part->p_memsz) {
        range = {start, part->p_memsz};
        return 1;
      }
    }
    return 0;
  };
  if (!dl_iterate_phdr(visit, &found)) throw std::string("shared memory was not found");
  return found;
}

}  // namespace

const char* run_grid(unsigned blocks, unsigned size, const std::function<void()>& thread) {
  static std::string failure;
  const char* const asked = getenv("GRADCOMP_SKIP_BARRIER");
  skipped = asked ? asked : "";
  kernel = &thread, gridDim = blocks;
  threads.resize(1024);
  try {
    const auto [shared, bytes] = shared_memory();
    for (unsigned block : shuffled(blocks)) {
      blockIdx = block;
      memset(shared, 0x7b, bytes);
      run_block(size);
    }
  } catch (const std::string& what) {
    threads.clear();  // they stopped in the middle of a kernel
    return (failure = what).c_str();
  }
  return nullptr;
}

bool block_barrier(bool vote, Site site) {
  return !is_skipped(site) && stop_at(Stop::block_barrier, site, vote);
}

void warp_barrier(Site site) {
  if (!is_skipped(site)) stop_at(Stop::warp_barrier, site);
}

uint64_t value_of_lane(unsigned mask, uint64_t mine, int lane, Site site) {
  if (mask != ~0u) abort();  // only whole warps are emulated
  return stop_at(Stop::shuffle, site, mine, lane);
}

}  // namespace emulator
