// Registers operators with torch.
#pragma once

#include <torch/csrc/stable/library.h>

#include <string>

#include "ops/executor.h"

namespace tilewright::ops {

// Each has one kernel for every device, so that a wrong device or an empty list reaches its checks.
class Operators {
 public:
  struct Operator {
    std::string schema;
    void (*kernel)(StableIValue*, uint64_t, uint64_t);
  };

  Operators(std::initializer_list<Operator> operators) {
    for (const auto& [schema, kernel] : operators) {
      schemas_.def(schema.c_str());
      kernels_.impl(schema.substr(0, schema.find('(')).c_str(), kernel);
    }
  }

 private:
  using Library = torch::stable::detail::StableLibrary;
  Library schemas_{Library::Kind::FRAGMENT, kNamespace, nullptr, __FILE__, __LINE__};
  Library kernels_{Library::Kind::IMPL, kNamespace, "CompositeExplicitAutograd", __FILE__, __LINE__};
};

}  // namespace tilewright::ops
