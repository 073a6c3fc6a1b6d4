// From a value at run time to a template argument.
#pragma once

#include <stdexcept>
#include <utility>

#include "core/dtype.h"

namespace tilewright {

// Calls body.template operator()<kOption>() for the option that equals `value`.
template <auto... kOptions, class Value, class Body>
void with_constant(Value value, Body&& body) {
  const bool found = ((value == kOptions && (body.template operator()<kOptions>(), true)) || ...);
  if (!found) throw std::logic_error("tilewright: the plan names a kernel that was not compiled");
}

// The same for the options in an array.
template <auto& kOptions, class Value, class Body>
void with_element_of(Value value, Body&& body) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    with_constant<kOptions[kIndex]...>(value, body);
  }(std::make_index_sequence<kOptions.size()>{});
}

template <class Body>
void with_half_dtype(DType dtype, Body&& body) {
  with_constant<DType::kBFloat16, DType::kFloat16>(dtype, body);
}

template <class Body>
void with_float_dtype(DType dtype, Body&& body) {
  with_constant<DType::kBFloat16, DType::kFloat16, DType::kFloat32>(dtype, body);
}

}  // namespace tilewright
