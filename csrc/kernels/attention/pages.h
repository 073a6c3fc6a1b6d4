// A cache whose sequences lie in pages. K and V are then [pages, page size, H, D].
#pragma once

#include "core/host_device.h"

namespace tilewright::attention {

// So many keys, from a multiple of it, lie in one page.
inline constexpr int kPageMultiple = 16;

struct Pages {
  const int32_t* table = nullptr;  // [sequences, width]; null without pages
  int width = 0;
  int size = 0;
  int count = 0;

  struct Place {
    int page;
    int row;
  };

  // Of a key before its sequence's end.
  TW_HOST_DEVICE Place place(int sequence, uint32_t key) const {
    return {table[int64_t{sequence} * width + key / size], static_cast<int>(key % size)};
  }

  // Of an entry of a sequence with so many keys. One past its end is not read.
  TW_HOST_DEVICE bool valid(int sequence, int entry, int keys) const {
    return entry * size >= keys || static_cast<uint32_t>(place(sequence, entry * size).page) < uint32_t(count);
  }
};

}  // namespace tilewright::attention
