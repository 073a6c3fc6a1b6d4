// What the memory-bound families share on the host.
#pragma once

#include <string>

#include "core/element.h"
#include "core/plane.h"
#include "core/with_constant.h"

namespace tilewright {

template <class Body>
void with_float_element(Element element, Body&& body) {
  with_constant<Element::kBFloat16, Element::kFloat16, Element::kFloat32>(element, body);
}

template <class Body>
void with_any_element(Element element, Body&& body) {
  with_constant<Element::kBFloat16, Element::kFloat16, Element::kFloat32, Element::kByte>(element, body);
}

inline void check_tile_count(int64_t tiles) {
  if (tiles > INT32_MAX) {
    throw std::runtime_error("tilewright: a call may have up to 2^31 - 1 tiles, got " + std::to_string(tiles));
  }
}

// What the address and length of every row are multiples of: 32, 16, 8 or 4 bytes, else 1.
inline int row_alignment(const Plane& plane, int64_t layers, int64_t rows, int64_t cols, int bytes) {
  if (!plane.data) return kSectorBytes;
  const uint64_t bits = reinterpret_cast<uintptr_t>(plane.data) | (layers > 1 ? plane.layer_stride : 0) |
                        (rows > 1 ? plane.row_stride : 0) | cols * bytes | kSectorBytes;
  return plane.col_stride == bytes && bits % 4 == 0 ? bits & -bits : 1;
}

}  // namespace tilewright
