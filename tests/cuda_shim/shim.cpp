// Runs a grid one block at a time. A thread runs as far ahead of the others as CUDA's rules let it,
// so that a missing barrier changes the result. What would hang a GPU aborts.
#include <cuda_runtime.h>
#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <string>
#include <vector>

namespace treeattn::cuda {
__thread __align__(32) unsigned char block_memory[49152];
}

namespace shim {
namespace {

using treeattn::cuda::block_memory;
constexpr unsigned kWarp = 32, kMaxThreads = 1024;
constexpr size_t kStackBytes = 64 << 10;

enum class State { ready, at_exchange, at_barrier, finished };

struct Fiber {
  void* registers[5];
  void* stack;
  State state;
  int line;        // where it waits
  unsigned turns;  // of exchanges; a fast lane fills one set of parcels while the other is read
};

Fiber scheduler, fibers[kMaxThreads];
Parcel parcels[2][kMaxThreads];
const std::function<void()>* running;

[[noreturn]] void fail(const char* problem) {
  std::fprintf(stderr, "shim: %s in block %u\n", problem, blockIdx.x);
  std::abort();
}

std::string setting(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value ? value : otherwise;
}

// swapcontext makes a system call, which would take most of the time.
__attribute__((noinline, no_sanitize_address)) void jump(Fiber& to) {
  __builtin_longjmp(to.registers, 1);
}

__attribute__((noipa, no_sanitize_address)) void transfer(Fiber& from, Fiber& to) {
  if (__builtin_setjmp(from.registers) == 0) jump(to);
}

void wait(State state, int line) {
  Fiber& self = fibers[threadIdx.x];
  self.state = state;
  self.line = line;
  transfer(self, scheduler);
}

void serve() {
  for (;;) {
    (*running)();
    wait(State::finished, 0);
  }
}

__attribute__((noipa, no_sanitize_address)) void start(Fiber& fiber) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber.stack = std::malloc(kStackBytes);
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, serve, 0);
  if (__builtin_setjmp(scheduler.registers) == 0) setcontext(&context);
}

std::vector<unsigned> in_order(unsigned count) {
  static const std::string order = setting("SHIM_ORDER", "forward");
  static std::mt19937 random;
  std::vector<unsigned> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  if (order == "backward") std::reverse(indices.begin(), indices.end());
  if (order == "random") std::shuffle(indices.begin(), indices.end(), random);
  return indices;
}

// Wakes the fibers if any is in `state`, which all of them must then be in, at the same line.
bool release(Fiber* first, unsigned count, State state, const char* problem) {
  Fiber* last = first + count;
  if (std::none_of(first, last, [&](const Fiber& f) { return f.state == state; })) return false;
  for (Fiber* fiber = first; fiber != last; ++fiber) {
    if (fiber->state != state || fiber->line != first->line) fail(problem);
    fiber->state = State::ready;
  }
  return true;
}

void run_warp(unsigned first) {
  const unsigned count = std::min(kWarp, blockDim.x - first);
  const std::vector<unsigned> lanes = in_order(count);
  do {
    for (unsigned lane : lanes) {
      threadIdx.x = first + lane;
      Fiber& fiber = fibers[threadIdx.x];
      fiber.stack ? transfer(scheduler, fiber) : start(fiber);
    }
  } while (release(fibers + first, count, State::at_exchange, "a divergent warp-wide operation"));
}

void run_block(size_t shared_bytes) {
  std::memset(block_memory, 0xff, shared_bytes);  // NaN
  for (unsigned thread = 0; thread < blockDim.x; ++thread) fibers[thread].turns = 0;
  do {
    for (unsigned warp : in_order((blockDim.x + kWarp - 1) / kWarp)) run_warp(warp * kWarp);
  } while (release(fibers, blockDim.x, State::at_barrier, "a divergent barrier"));
}

size_t shared_limit() { return std::stoul(setting("SHIM_SHARED_BYTES", "49152")); }

float to_tf32(float value) { return __uint_as_float(__float_as_uint(value) & 0xffffe000); }

}  // namespace

cudaError_t run(const cudaLaunchConfig_t& config, const std::function<void()>& kernel) {
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  const size_t bytes = config.dynamicSmemBytes;
  if (gridDim.x == 0 || blockDim.x == 0 || blockDim.x > kMaxThreads ||
      bytes > std::min(shared_limit(), sizeof(block_memory))) {
    return cudaErrorInvalidConfiguration;
  }
  running = &kernel;
  ASAN_POISON_MEMORY_REGION(block_memory + bytes, sizeof(block_memory) - bytes);
  for (unsigned block : in_order(gridDim.x)) {
    blockIdx.x = block;
    run_block(bytes);
  }
  ASAN_UNPOISON_MEMORY_REGION(block_memory, sizeof(block_memory));
  return cudaSuccess;
}

const Parcel* exchange(unsigned mask, const void* value, size_t size, int line) {
  const unsigned first = threadIdx.x / kWarp * kWarp;
  if (mask != 0xffffffff || first + kWarp > blockDim.x) fail("an operation on part of a warp");
  Parcel* set = parcels[fibers[threadIdx.x].turns++ % 2];
  std::memcpy(&set[threadIdx.x], value, size);
  wait(State::at_exchange, line);
  return set + first;
}

}  // namespace shim

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrMaxSharedMemoryPerBlock
               ? int(shim::shared_limit())
               : std::stoi(shim::setting("SHIM_MULTIPROCESSORS", "2"));
  return cudaSuccess;
}

void __syncthreads(const char* file, int line) {
  static const std::string dropped = shim::setting("SHIM_DROPPED_BARRIER", "");
  if (!dropped.empty() && dropped == file + (":" + std::to_string(line))) return;
  shim::wait(shim::State::at_barrier, line);
}

unsigned __ballot_sync(unsigned mask, bool vote, int line) {
  const shim::Parcel* votes = shim::exchange(mask, &vote, sizeof(vote), line);
  unsigned word = 0;
  for (unsigned lane = 0; lane < shim::kWarp; ++lane) {
    word |= unsigned(votes[lane].bytes[0]) << lane;
  }
  return word;
}

// The fragments are laid out as in the PTX manual, "Matrix Fragments for mma.m16n8k8".
__attribute__((no_sanitize("address", "undefined"))) void mma_tf32(float (&c)[4],
                                                                   const float (&a)[4],
                                                                   const float (&b)[2]) {
  struct __attribute__((may_alias)) Fragments {
    float a[4], b[2];
  } mine;
  static_assert(sizeof(Fragments) == sizeof(shim::Parcel));
  std::transform(a, a + 4, mine.a, shim::to_tf32);
  std::transform(b, b + 2, mine.b, shim::to_tf32);
  const auto* lanes =
      reinterpret_cast<const Fragments*>(shim::exchange(0xffffffff, &mine, sizeof(mine), __LINE__));
  const unsigned lane = threadIdx.x % shim::kWarp;
  for (unsigned i = 0; i < 4; ++i) {
    const unsigned row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
    double sum = c[i];
    for (unsigned k = 0; k < 8; ++k) {
      sum += double(lanes[row % 8 * 4 + k % 4].a[row / 8 + k / 4 * 2]) *
             lanes[column * 4 + k % 4].b[k / 4];
    }
    const float nearest = float(sum);
    c[i] = fabs(nearest) > fabs(sum) && isfinite(nearest) ? nextafterf(nearest, 0) : nearest;
  }
}
