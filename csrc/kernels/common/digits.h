// One token as integer digits: what the kernel in front of a ternary layer leaves for its integer MMAs.
//
// The layer masks a byte's codes where they lie, so code c at place p of four counts as c << p * bits. The value that
// it meets is therefore divided by as much, in a unit that gives its group's largest value 30 bits. That leaves at
// least 24 bits, which are rounded and written as four signed digits of 8 bits.
//
// A group's slot holds 32 bytes for each 8 values, which belong to two bytes of codes: for each digit and place, the
// first byte's and the second's. With one bit to a weight, the bytes' lower four places come first in the slot, and
// then their upper four. A DigitScale follows for the lower two digits, and one for the upper two.
#pragma once

#include "core/host_device.h"

namespace tilewright {

// A group's product is the sum over both pairs of digits of unit * (their product with the codes) + offset.
struct DigitScale {
  float unit;
  float offset;  // since a code is one more than its weight
};

struct Digits {
  char* data = nullptr;  // from a multiple of 16 bytes, or null for none
  int group = 0;         // 64 or 128
  int bits = 0;

  TW_HOST_DEVICE static constexpr int slot_bytes(int group) { return 4 * group + 2 * sizeof(DigitScale); }
};

}  // namespace tilewright
