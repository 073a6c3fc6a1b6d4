// segment_matmul_fp8: schema, argument checks, allocation and dispatch.
#include "gemm/planner.h"
#include "ops/offsets.h"

namespace tilewright::ops {
namespace {

Tensor segment_matmul_fp8(const Tensor& inputs, const Tensor& inputs_scale, const Tensor& ptr, const Tensor& other,
                          const Tensor& other_scale, OptionalType out_dtype) {
  const Argument rows{"inputs", inputs};
  Call call("segment_matmul_fp8", rows);
  call.rank(rows, 2, "[M, K]");
  if (inputs.scalar_type() != ScalarType::Float8_e4m3fn && inputs.scalar_type() != ScalarType::Float8_e4m3fnuz) {
    call.fail("inputs must be float8_e4m3fn or float8_e4m3fnuz, got ", dtype_text(inputs));
  }
  call.rank({"other", other}, 3, "[G, K, N]");
  const int64_t groups = check_ptr(call, ptr, rows, other), m = inputs.size(0), k = inputs.size(1), n = other.size(2);
  call.operand("other", other, {groups, k, n}, "[G, K, N]");
  const auto check_scales = [&](const Argument& scales, std::initializer_list<int64_t> sizes, const char* dims) {
    call.dtype(scales, ScalarType::Float);
    call.device(scales, rows);
    call.shape(scales, sizes, dims);
  };
  const int64_t blocks = ceil_div(k, gemm::kScaleBlock);
  check_scales({"inputs_scale", inputs_scale}, {m, blocks}, "[M, ceil(K / 128)]");
  check_scales({"other_scale", other_scale}, {groups, blocks, ceil_div(n, gemm::kScaleBlock)},
               "[G, ceil(K / 128), ceil(N / 128)]");
  const ScalarType type = out_dtype.value_or(ScalarType::BFloat16);
  call.narrow_floating("out_dtype", type);
  if (m > kMaxIndices || n > kMaxIndices || !gemm::tiles_countable(m, n, groups)) {
    call.fail("M, N and the number of 128 x 128 tiles must each be at most ", kMaxIndices, ", got M = ", m, ", N = ", n,
              " and G = ", groups);
  }

  const Tensor out = call.allocator.of(type).empty(m, n);
  call.run(gemm::Fp8SegmentGemm{{place_offsets(ptr, call.executor), as_view(inputs), as_view(other), {}, as_view(out)},
                                as_view(inputs_scale),
                                as_view(other_scale)});
  return out;
}

const Operators operators{
    {"segment_matmul_fp8(Tensor inputs, Tensor inputs_scale, Tensor ptr, Tensor other, Tensor other_scale, "
     "ScalarType? out_dtype=None) -> Tensor",
     kernel<segment_matmul_fp8>()},
};

}  // namespace

}  // namespace tilewright::ops
