// Activation functions by name.
#pragma once

#include "core/activation.h"
#include "ops/checks.h"

namespace tilewright::ops {

inline Activation parse_activation(const Checks& check, const std::string& name) {
  if (name == "relu") return Activation::kRelu;
  if (name == "silu") return Activation::kSilu;
  if (name == "gelu") return Activation::kGelu;
  if (name == "gelu_tanh") return Activation::kGeluTanh;
  check.fail("activation must be relu, silu, gelu or gelu_tanh, got '", name, "'");
}

inline Activation parse_gate_activation(const Checks& check, const std::string& name) {
  if (name != "silu" && name != "gelu" && name != "gelu_tanh") {
    check.fail("activation must be silu, gelu or gelu_tanh, got '", name, "'");
  }
  return parse_activation(check, name);
}

inline Activation parse_expert_activation(const Checks& check, const std::string& name) {
  if (name == "gpt_oss") return Activation::kGptOss;
  if (name != "silu" && name != "gelu" && name != "gelu_tanh") {
    check.fail("activation must be silu, gelu, gelu_tanh or gpt_oss, got '", name, "'");
  }
  return parse_activation(check, name);
}

}  // namespace tilewright::ops
