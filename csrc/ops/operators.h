// Registers operators with torch, and lists them for Python's direct calls.
#pragma once

#include <torch/csrc/stable/library.h>

#include <map>
#include <string>

#include "ops/executor.h"
#include "ops/unboxed.h"

namespace tilewright::ops {

struct Kernel {
  void (*boxed)(StableIValue*, uint64_t, uint64_t);
  UnboxedKernel unboxed;
};

template <auto kFunction>
Kernel kernel() {
  return {TORCH_BOX(kFunction), unboxed<kFunction>(kFunction)};
}

// Each has one kernel for every device, so that a wrong device or an empty list reaches its checks.
class Operators {
 public:
  struct Operator {
    std::string schema;
    Kernel kernel;
  };

  Operators(std::initializer_list<Operator> operators) {
    for (const Operator& op : operators) {
      const std::string name = op.schema.substr(0, op.schema.find('('));
      schemas_.def(op.schema.c_str());
      kernels_.impl(name.c_str(), op.kernel.boxed);
      by_name().emplace(name, op.kernel.unboxed);
    }
  }

  static std::map<std::string, UnboxedKernel>& by_name() {
    static std::map<std::string, UnboxedKernel> operators;
    return operators;
  }

 private:
  using Library = torch::stable::detail::StableLibrary;
  Library schemas_{Library::Kind::FRAGMENT, kNamespace, nullptr, __FILE__, __LINE__};
  Library kernels_{Library::Kind::IMPL, kNamespace, "CompositeExplicitAutograd", __FILE__, __LINE__};
};

// An argument of type `str`. torch's own unboxing of a std::string leaks a copy on every call.
struct Text : std::string {};

}  // namespace tilewright::ops

template <>
struct torch::stable::detail::ToImpl<tilewright::ops::Text> {
  static tilewright::ops::Text call(StableIValue value, uint64_t, bool) {
    const auto handle = to<StringHandle>(value);
    const char* data = nullptr;
    size_t length = 0;
    TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle, &data));
    TORCH_ERROR_CODE_CHECK(torch_string_length(handle, &length));
    tilewright::ops::Text text{{data, length}};
    TORCH_ERROR_CODE_CHECK(torch_delete_string(handle));
    return text;
  }
};

template <>
struct torch::stable::detail::UnboxType<std::string> {
  using type = tilewright::ops::Text;
};

template <>
struct torch::stable::detail::UnboxType<std::optional<std::string>> {
  using type = std::optional<tilewright::ops::Text>;
};
