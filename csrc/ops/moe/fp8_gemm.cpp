// segment_matmul_fp8: schema, argument checks, allocation and dispatch.
#include <torch/csrc/stable/library.h>

#include "kernels/moe/config.h"
#include "ops/offsets.h"
#include "ops/planes.h"

namespace tilewright::ops {
namespace {

Plane plane_of(const Tensor& tensor) { return as_flat(tensor, Flatten::kToStack).plane; }

Tensor segment_matmul_fp8(const Tensor& inputs, const Tensor& inputs_scale, const Tensor& ptr, const Tensor& other,
                          const Tensor& other_scale, std::optional<ScalarType> out_dtype) {
  const Checks check{"segment_matmul_fp8"};
  const Argument rows{"inputs", inputs};
  check.rank(rows, 2, "[M, K]");
  check.known_device(rows);
  const bool fnuz = inputs.scalar_type() == ScalarType::Float8_e4m3fnuz;
  if (!fnuz && inputs.scalar_type() != ScalarType::Float8_e4m3fn) {
    check.fail("inputs must be float8_e4m3fn or float8_e4m3fnuz, got ", dtype_text(inputs));
  }
  check.rank({"other", other}, 3, "[G, K, N]");
  check.same_dtype_and_device({"other", other}, rows);
  const int64_t groups = check_ptr(check, ptr, rows, other), m = inputs.size(0), k = inputs.size(1), n = other.size(2);
  check.shape({"other", other}, {groups, k, n}, "[G, K, N]");
  const auto check_scales = [&](const Argument& scales, std::initializer_list<int64_t> sizes, const char* dims) {
    check.dtype(scales, ScalarType::Float);
    check.device(scales, rows);
    check.shape(scales, sizes, dims);
  };
  const int64_t blocks = ceil_div(k, moe::kScaleBlock);
  check_scales({"inputs_scale", inputs_scale}, {m, blocks}, "[M, ceil(K / 128)]");
  check_scales({"other_scale", other_scale}, {groups, blocks, ceil_div(n, moe::kScaleBlock)},
               "[G, ceil(K / 128), ceil(N / 128)]");
  const ScalarType type = out_dtype.value_or(ScalarType::BFloat16);
  if (type != ScalarType::BFloat16 && type != ScalarType::Half && type != ScalarType::Float) {
    check.fail("out_dtype must be bfloat16, float16 or float32, got ", dtype_text(type));
  }
  if (m > moe::kMaxRows || n > moe::kMaxRows || !gemm::tiles_countable(m, n, groups)) {
    check.fail("M, N and the number of 128 x 128 tiles must each be at most ", moe::kMaxRows, ", got M = ", m,
               ", N = ", n, " and G = ", groups);
  }

  Executor executor(check.op, inputs);
  const Tensor out = Allocator::like(inputs).of(type).empty(m, n);
  executor.run(moe::Fp8Gemm{place_offsets(ptr, executor), fnuz ? Fp8::kE4M3Fnuz : Fp8::kE4M3, k, plane_of(inputs),
                            plane_of(inputs_scale), plane_of(other), plane_of(other_scale), as_matrix(out)});
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tilewright, library) {
  library.def(
      "segment_matmul_fp8(Tensor inputs, Tensor inputs_scale, Tensor ptr, Tensor other, Tensor other_scale, "
      "ScalarType? out_dtype=None) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(tilewright, CompositeExplicitAutograd, library) {
  library.impl("segment_matmul_fp8", TORCH_BOX(&segment_matmul_fp8));
}

}  // namespace tilewright::ops
