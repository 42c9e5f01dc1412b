// What the driver and a compiled kernel share.
#pragma once
#include <cstdint>
struct Index {
  unsigned x, y, z;
};
struct Context {
  Index thread, group, block, grid;
  int lane;
  const char* fault;
  void (*barrier)(const void* site);
  uint64_t (*shuffle)(uint64_t value, int lane);
};
struct Kernel {
  void (*call)(void** arguments);
  Context* context;
  void (*poison)(unsigned dynamic_bytes);  // fills shared memory with NaNs
  unsigned bound;                          // on the threads in a block
  bool cooperates;                         // or else each thread can run to its end in turn
};
