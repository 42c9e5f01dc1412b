// 16-bit floats, on those of g++.
#pragma once
typedef _Float16 __half, half;
struct alignas(4) __half2 {
  half x, y;
};
typedef __half2 half2;
inline half2 make_half2(half x, half y) { return {x, y}; }
inline half __float2half_rn(float x) { return x; }
inline half __float2half(float x) { return x; }
inline float __half2float(half x) { return x; }
inline bool __hgt(half a, half b) { return a > b; }
inline bool __hlt(half a, half b) { return a < b; }
inline half __habs(half x) { return fabsf(x); }
inline half hpow(half x, half y) { return powf(x, y); }
#define HALF(name, f) \
  inline half name(half x) { return f(x); }
HALF(hexp, expf);
HALF(hlog, logf);
HALF(hsqrt, sqrtf);
HALF(hrsqrt, rsqrtf);
HALF(htanh, tanhf);
HALF(herf, erff);
HALF(hsin, sinf);
HALF(hcos, cosf);
HALF(htan, tanf);
HALF(hatan, atanf);
HALF(hfloor, floorf);
HALF(hceil, ceilf);
HALF(htrunc, truncf);
HALF(hrint, rintf);
