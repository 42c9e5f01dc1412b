// Runs a bundled model of one float32 input and one float32 output, with no Python.
//
//   run_bundle model.so 1 3 224 224 < input.raw > output.raw
//
// docs/deploying.md has the command that compiles it.

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

namespace ffi = tvm::ffi;

int main(int argc, char** argv) try {
  if (argc < 2) {
    std::fprintf(stderr, "usage: %s LIBRARY SIZE... < INPUT > OUTPUT\n", argv[0]);
    return 2;
  }
  ffi::Module library = ffi::Module::LoadFromFile(argv[1]);
  auto machine = library->GetFunction("vm_load_executable").value()().cast<ffi::Module>();
  const int pooled_allocator = 2;
  machine->GetFunction("vm_initialization").value()(int(kDLCPU), 0, pooled_allocator);

  // TVM allocates the input, since its kernels need an alignment of 64 bytes.
  std::vector<int64_t> shape;
  for (int i = 2; i < argc; ++i) shape.push_back(std::atoll(argv[i]));
  ffi::Function allocate = ffi::Function::GetGlobalRequired("runtime.TVMTensorAllocWithScope");
  auto input = allocate(ffi::Shape(shape), DLDataType{kDLFloat, 32, 1}, DLDevice{kDLCPU, 0}, nullptr)
                   .cast<ffi::Tensor>();
  if (std::fread(input.data_ptr(), sizeof(float), input.numel(), stdin) != size_t(input.numel())) {
    std::fprintf(stderr, "the input is shorter than its shape\n");
    return 2;
  }

  auto output = machine->GetFunction("main").value()(input).cast<ffi::Tensor>();
  std::fwrite(output.data_ptr(), sizeof(float), output.numel(), stdout);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
