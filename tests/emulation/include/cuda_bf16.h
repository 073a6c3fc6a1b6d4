#pragma once

#include "core/dtype.h"

struct __nv_bfloat16 {
  __nv_bfloat16() = default;
  explicit __nv_bfloat16(float value) : bits(tilewright::narrow<tilewright::DType::kBFloat16>(value)) {}
  explicit operator float() const { return tilewright::widen<tilewright::DType::kBFloat16>(bits); }

  uint16_t bits;
};
