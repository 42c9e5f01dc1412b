// A stand-in for libcuda.so.1 and libcudart.so.13, as far as TVM's CUDA runtime uses them.
#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>

#include "launch.h"

namespace {

std::string last_error;

int fail(std::string why) {
  last_error = why;
  return 1;
}

// ---- Memory. It starts as NaNs, and ends at most 63 bytes before a page that cannot be touched.

constexpr size_t kPage = 4096;
constexpr char kFresh = char(0xff);

struct Allocation {
  char* base;
  size_t mapped, size;
};
std::map<char*, Allocation> allocations;

char* reserve(size_t size) {
  int flags = MAP_PRIVATE | MAP_ANON | MAP_NORESERVE;
  return (char*)mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
}

// Whether the slack after some allocation has changed. It is restored.
bool was_overrun() {
  bool found = false;
  for (auto& [data, each] : allocations) {
    char *start = data + each.size, *end = each.base + each.mapped - kPage;
    found |= std::any_of(start, end, [](char byte) { return byte != kFresh; });
    std::fill(start, end, kFresh);
  }
  return found;
}

// ---- Threads, as fibers. swapcontext would make a system call at each switch.

extern "C" void fiber_switch(void** save, void* load);
asm(R"(
  .text
  .hidden fiber_switch
  .globl fiber_switch
fiber_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

enum State { READY, AT_BARRIER, AT_SHUFFLE, DONE };

struct Fiber {
  void* stack;
  State state;
  Index index;
  const void* barrier;         // at which it waits
  uint64_t offered, received;  // in a shuffle
  int source;                  // the lane that it receives from
};

constexpr int kWarp = 32, kMaxThreads = 1024;
constexpr size_t kStack = 640 << 10;  // CUDA allows a thread 512 KiB of local memory

Fiber fibers[kMaxThreads], *current;
void *scheduler, **arguments;
Kernel* running;
const bool is_reversed = getenv("CUDA_EMULATOR_REVERSE");  // shows races that the order hides

uint64_t in_order(uint64_t index, uint64_t count) { return is_reversed ? count - 1 - index : index; }

Index unravel(uint64_t index, Index shape) {
  return {unsigned(index % shape.x), unsigned(index / shape.x % shape.y),
          unsigned(index / shape.x / shape.y)};
}

void pause_as(State state) {
  current->state = state;
  fiber_switch(&current->stack, scheduler);
}

void start() {
  running->call(arguments);
  pause_as(DONE);
}

void barrier(const void* site) {
  current->barrier = site;
  pause_as(AT_BARRIER);
}

uint64_t shuffle(uint64_t value, int lane) {
  current->offered = value;
  current->source = lane;
  pause_as(AT_SHUFFLE);
  return current->received;
}

// Each lane runs as far as it can before the next, so code that counts on lockstep goes wrong.
void run_warp(Context& context, Fiber* warp, int lanes) {
  for (bool has_shuffled = true; has_shuffled;) {
    for (int turn = 0; turn < lanes; turn++) {
      current = warp + in_order(turn, lanes);
      if (current->state != READY) continue;
      context.thread = current->index;
      context.lane = current - warp;
      fiber_switch(&scheduler, current->stack);
    }
    for (Fiber* each = warp; each < warp + lanes; each++) {
      if (each->state != AT_SHUFFLE) continue;
      bool is_active = each->source < lanes && warp[each->source].state == AT_SHUFFLE;
      each->received = is_active ? warp[each->source].offered : ~0ull;
    }
    has_shuffled = false;
    for (Fiber* each = warp; each < warp + lanes; each++) {
      if (each->state != AT_SHUFFLE) continue;
      each->state = READY;
      has_shuffled = true;
    }
  }
}

// So does each warp, so a missing barrier shows.
int run_cooperating(Context& context, int count) {
  static char* stacks = reserve(kMaxThreads * kStack);
  for (int thread = 0; thread < count; thread++) {
    // The offset keeps the stacks off each other's cache lines. A first switch returns to `start`.
    void** top = (void**)(stacks + (thread + 1) * kStack - thread % 64 * 256);
    top[-2] = (void*)start;
    fibers[thread] = {top - 8, READY, unravel(thread, context.block)};
  }
  int warps = (count + kWarp - 1) / kWarp;
  while (true) {
    for (int turn = 0; turn < warps; turn++) {
      int first = kWarp * in_order(turn, warps);
      run_warp(context, fibers + first, std::min(kWarp, count - first));
    }
    const void* site = nullptr;
    for (Fiber* each = fibers; each < fibers + count; each++) {
      if (each->state != AT_BARRIER) continue;
      if (site && site != each->barrier) return fail("threads wait at different barriers");
      site = each->barrier;
      each->state = READY;
    }
    if (!site) return 0;
  }
}

void run_independent(Context& context, int count) {
  for (int turn = 0; turn < count; turn++) {
    context.thread = unravel(in_order(turn, count), context.block);
    running->call(arguments);
  }
}

uint64_t volume(Index shape) { return uint64_t(shape.x) * shape.y * shape.z; }

}  // namespace

// ---- What TVM calls.

struct LaunchConfig {
  Index grid, block;
  unsigned shared;
};

extern "C" {

int cuLaunchKernelEx(const LaunchConfig* config, Kernel* kernel, void** args, void**) {
  Index grid = config->grid, block = config->block;
  uint64_t blocks = volume(grid), threads = volume(block);
  if (!blocks || grid.x > 0x7fffffff || grid.y > 65535 || grid.z > 65535)
    return fail("CUDA_ERROR_INVALID_VALUE: the grid is beyond CUDA's limits");
  if (!threads || threads > kMaxThreads || block.z > 64 || threads > kernel->bound)
    return fail("CUDA_ERROR_INVALID_VALUE: the block is beyond CUDA's limits");
  if (config->shared > 227 << 10) return fail("CUDA_ERROR_INVALID_VALUE: too much shared memory");

  Context& context = *kernel->context;
  context = {{}, {}, block, grid, 0, nullptr, barrier, shuffle};
  running = kernel;
  arguments = args;
  for (uint64_t turn = 0; turn < blocks; turn++) {
    context.group = unravel(in_order(turn, blocks), grid);
    if (kernel->cooperates) {
      kernel->poison(config->shared);
      if (run_cooperating(context, threads)) return 1;
    } else {
      run_independent(context, threads);
    }
  }
  if (context.fault) return fail(context.fault);
  return was_overrun() ? fail("CUDA_ERROR_ILLEGAL_ADDRESS: a write past an allocation") : 0;
}

int cuModuleLoadData(void** module, const char* path) {
  *module = dlopen(path, RTLD_NOW);
  return *module ? 0 : fail(dlerror());
}

int cuModuleGetFunction(void** function, void* module, const char* name) {
  *function = dlsym(module, (std::string("about_") + name).c_str());
  return *function ? 0 : fail(name);
}

int cudaMalloc(char** data, size_t size) {
  size_t padded = (size + 63) / 64 * 64, mapped = (padded + kPage - 1) / kPage * kPage + 2 * kPage;
  char* base = reserve(mapped);
  if (base == MAP_FAILED) return fail("out of memory");
  memset(base, kFresh, mapped);
  mprotect(base, kPage, PROT_NONE);
  mprotect(base + mapped - kPage, kPage, PROT_NONE);
  *data = base + mapped - kPage - padded;
  allocations[*data] = {base, mapped, size};
  return 0;
}

int cudaFree(char* data) {
  if (auto found = allocations.extract(data)) munmap(found.mapped().base, found.mapped().mapped);
  return 0;
}

int cudaMemcpyAsync(void* to, const void* from, size_t size, int, void*) {
  memmove(to, from, size);
  return 0;
}

int cudaDeviceGetAttribute(int* value, int attribute, int) {
  static const std::map<int, int> h100{
      {1, 1024},       // threads in a block
      {2, 1024},       // along x
      {3, 1024},       // along y
      {4, 64},         // along z
      {8, 48 << 10},   // bytes of shared memory
      {10, 32},        // threads in a warp
      {12, 65536},     // registers in a block
      {13, 1980000},   // kHz
      {16, 132},       // multiprocessors
      {38, 50 << 20},  // bytes of L2 cache
      {75, 9},         // major version
      {76, 0},         // minor version
  };
  if (!h100.count(attribute)) return fail("unknown attribute");
  *value = h100.at(attribute);
  return 0;
}

int cudaMallocHost(char** data, size_t size) { return cudaMalloc(data, size); }
int cudaFreeHost(char* data) { return cudaFree(data); }
int cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = 16ul << 30, 0; }
int cudaGetDevice(int* id) { return *id = 0, 0; }
int cudaGetDeviceCount(int* count) { return *count = 1, 0; }
int cuDeviceGetName(char* name, int, int) { return strcpy(name, "emulated"), 0; }
int cuGetErrorName(int, const char** text) { return *text = last_error.c_str(), 0; }
int cuGetErrorString(int, const char** text) { return *text = last_error.c_str(), 0; }
const char* cudaGetErrorName(int) { return last_error.c_str(); }
const char* cudaGetErrorString(int) { return last_error.c_str(); }

#define NOTHING_TO_DO(name) int name() { return 0; }
NOTHING_TO_DO(cuFuncSetAttribute)
NOTHING_TO_DO(cuModuleUnload)
NOTHING_TO_DO(cudaGetLastError)
NOTHING_TO_DO(cudaPeekAtLastError)
NOTHING_TO_DO(cudaSetDevice)
NOTHING_TO_DO(cudaStreamSynchronize)

#define ABSENT(name) int name() { return fail(#name " is not emulated"); }
ABSENT(cuTensorMapEncodeTiled)
ABSENT(cudaEventCreate)
ABSENT(cudaEventDestroy)
ABSENT(cudaEventElapsedTime)
ABSENT(cudaEventRecord)
ABSENT(cudaEventSynchronize)
ABSENT(cudaGetDeviceProperties)
ABSENT(cudaGraphDestroy)
ABSENT(cudaGraphExecDestroy)
ABSENT(cudaGraphInstantiate)
ABSENT(cudaGraphLaunch)
ABSENT(cudaMemcpyPeerAsync)
ABSENT(cudaStreamBeginCapture)
ABSENT(cudaStreamCreate)
ABSENT(cudaStreamCreateWithFlags)
ABSENT(cudaStreamDestroy)
ABSENT(cudaStreamEndCapture)
ABSENT(cudaStreamWaitEvent)

}  // extern "C"
