// Usage: run_script_module libtilewright.so module.pt. Prints the module's result on a fixed input, without Python.
#include <ATen/ops/arange.h>
#include <dlfcn.h>
#include <torch/csrc/jit/serialization/import.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc != 3 || !dlopen(argv[1], RTLD_NOW)) {
    std::cerr << (argc != 3 ? "expected a library and a module" : dlerror()) << '\n';
    return 1;
  }
  torch::jit::Module module = torch::jit::load(argv[2]);
  const at::Tensor out = module.forward({at::arange(6.0, at::kFloat).view({3, 2})}).toTensor();
  for (int64_t index = 0; index < out.numel(); ++index) std::cout << out.flatten()[index].item<float>() << '\n';
}
