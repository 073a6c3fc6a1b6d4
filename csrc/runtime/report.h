// What a dry run says of each kernel that it would launch: the fields of Python's KernelChoice, as "field=value".
#pragma once

#include <sstream>
#include <string>
#include <vector>

#include "core/dtype.h"

namespace tilewright {

inline const char* dtype_name(DType dtype) {
  constexpr const char* kOneByte[] = {"float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "uint8"};
  if (element_bytes(dtype) == 1) return kOneByte[static_cast<int>(dtype)];
  if (element_bytes(dtype) == 2) return dtype == DType::kFloat16 ? "float16" : "bfloat16";
  return dtype == DType::kFloat32 ? "float32" : "float64";
}

struct Report {
  const char* step = nullptr;  // what the operator calls the problem at hand
  std::vector<std::string> fields;

  // Starts a kernel's entry.
  Report& kernel(const std::string& name) { return set("step", step).set("name", name); }

  Report& grid(int64_t tile_rows, int64_t tile_cols, int64_t blocks, int64_t workspace_bytes = 0) {
    return set("tile", tile_rows, ",", tile_cols).set("blocks", blocks).set("workspace_bytes", workspace_bytes);
  }

  Report& cast(DType from, DType to) { return set("math", dtype_name(from), " to ", dtype_name(to)); }

  template <class... Parts>
  Report& set(const char* field, const Parts&... parts) {
    std::ostringstream text;
    ((text << field << '=') << ... << parts);
    fields.push_back(text.str());
    return *this;
  }
};

}  // namespace tilewright
