// CUDA C++ as far as TVM generates it, for g++.
#pragma once
#include <math.h>
#include <string.h>
#include <utility>
#include "launch.h"

// ---- Keywords and built-in variables.

static Context context_;
#define threadIdx context_.thread
#define blockIdx context_.group
#define blockDim context_.block
#define gridDim context_.grid
#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))

// ---- Shared memory. It is filled with NaNs before each block.

#define SHARED static __attribute__((section("shared_memory")))
SHARED __align__(1024) char some_shared_[1] __attribute__((used));
__align__(1024) static unsigned char dynamic_shared_[227 << 10];
extern char __start_shared_memory[] __attribute__((visibility("hidden"))),
    __stop_shared_memory[] __attribute__((visibility("hidden")));
static void poison_(unsigned dynamic) {
  memset(__start_shared_memory, 0xff, __stop_shared_memory - __start_shared_memory);
  memset(dynamic_shared_, 0xff, dynamic);
}

// ---- Barriers and shuffles.

#define __syncthreads() context_.barrier((const void*)(__COUNTER__ + 1L))
#define __activemask() 0xffffffffu
template <class T>
T shuffled_(T value, int lane) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = context_.shuffle(bits, lane);
  memcpy(&value, &bits, sizeof value);
  return value;
}
template <class T>
T __shfl_sync(unsigned, T v, int l, int w) {
  return shuffled_(v, context_.lane / w * w + l % w);
}
template <class T>
T __shfl_down_sync(unsigned, T v, int d, int w) {
  int l = context_.lane;
  return shuffled_(v, l % w + d < w ? l + d : l);
}
template <class T>
T __shfl_up_sync(unsigned, T v, int d, int w) {
  int l = context_.lane;
  return shuffled_(v, l % w >= d ? l - d : l);
}
#define __syncwarp(...) shuffled_(0, 0)

// ---- Vector types and functions.

#define VECTORS(name, T)                                                        \
  struct name##1 { T x; };                                                      \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct name##3 { T x, y, z; };                                                \
  struct alignas(sizeof(T) > 4 ? 16 : 4 * sizeof(T)) name##4 { T x, y, z, w; }; \
  inline name##1 make_##name##1(T x) { return {x}; }                            \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                    \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }            \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float);
VECTORS(double, double);
VECTORS(int, int);
VECTORS(uint, unsigned);
VECTORS(short, short);
VECTORS(ushort, unsigned short);
VECTORS(char, signed char);
VECTORS(uchar, unsigned char);
VECTORS(longlong, long long);
VECTORS(ulonglong, unsigned long long);
// CUDA's max and min of floats are fmax and fmin, which drop a NaN.
inline float max(float a, float b) { return fmaxf(a, b); }
inline float min(float a, float b) { return fminf(a, b); }
inline double max(double a, double b) { return fmax(a, b); }
inline double min(double a, double b) { return fmin(a, b); }
template <class A, class B, class = decltype(A() % B())>
auto max(A a, B b) {
  return a > b ? +a : +b;
}
template <class A, class B, class = decltype(A() % B())>
auto min(A a, B b) {
  return a < b ? +a : +b;
}
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
#define __clz(x) ((x) ? __builtin_clz(x) : 32)
#define __clzll(x) ((x) ? __builtin_clzll(x) : 64)
template <class T>
T atomicAdd(T* p, T v) {
  T old = *p;
  *p += v;
  return old;
}

// ---- The record that the driver looks up for each kernel.

template <class... A, size_t... I>
void unpack_(void (*f)(A...), void** a, std::index_sequence<I...>) {
  f(*(A*)a[I]...);
}
template <class... A>
void call_(void (*f)(A...), void** a) {
  unpack_(f, a, std::index_sequence_for<A...>());
}
#define KERNEL(name, bound, cooperates)                                                            \
  extern "C" {                                                                                     \
  Kernel about_##name = {[](void** a) { call_(name, a); }, &context_, poison_, bound, cooperates}; \
  }

// ---- What -fsanitize calls. The launch then fails, as it may on a GPU.

#define FAULT(name, text)                                      \
  asm(".hidden __ubsan_handle_" #name);                        \
  extern "C" void name##_(void*) asm("__ubsan_handle_" #name); \
  void name##_(void*) { context_.fault = text; }
FAULT(type_mismatch_v1, "CUDA_ERROR_MISALIGNED_ADDRESS");
FAULT(out_of_bounds, "an index is outside a local or shared array");
