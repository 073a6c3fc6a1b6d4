#include "runtime/cpu.h"

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#include <torch/csrc/stable/ops.h>

#include <array>
#include <cmath>

#include "core/fp8.h"

namespace tilewright::cpu {
namespace {

int32_t shim_dtype(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
      return aoti_torch_dtype_bfloat16();
    case DType::kFloat16:
      return aoti_torch_dtype_float16();
    case DType::kFloat32:
      return aoti_torch_dtype_float32();
    default:
      return aoti_torch_dtype_float64();
  }
}

torch::stable::Tensor borrow(const TensorView& matrix) {
  const int64_t sizes[] = {matrix.rows, matrix.cols};
  const int64_t strides[] = {matrix.row_stride / matrix.bytes(), matrix.col_stride / matrix.bytes()};
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob(matrix.data, 2, sizes, strides, 0, shim_dtype(matrix.dtype),
                                                            aoti_torch_device_type_cpu(), -1, &handle));
  return torch::stable::Tensor(handle);
}

// out = a @ b + addend, where the addend is absent, one row, or `out` itself.
void aten_gemm(const TensorView& a, const TensorView& b, const TensorView& addend, const TensorView& out) {
  if (addend.data) {
    const auto result = borrow(out), added = addend.data == out.data ? result : borrow(addend);
    TORCH_ERROR_CODE_CHECK(aoti_torch_cpu_addmm_out(result.get(), added.get(), borrow(a).get(), borrow(b).get(), 1, 1));
  } else {
    TORCH_ERROR_CODE_CHECK(aoti_torch_cpu_mm_out(borrow(out).get(), borrow(a).get(), borrow(b).get()));
  }
}

// Without AVX-512, ATen's 16-bit GEMM is a plain loop, tens of times slower than its float32 one.
bool has_fast_16_bit_gemm() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx512f");
#else
  return true;
#endif
}

// A float32 matrix with the shape and orientation of `model`.
struct Widened {
  torch::stable::Tensor storage;
  TensorView matrix;

  explicit Widened(const TensorView& model)
      : storage(torch::stable::empty({model.rows * model.cols}, torch::headeronly::ScalarType::Float)),
        matrix(model.is_transposed()
                   ? TensorView::dense(storage.mutable_data_ptr(), DType::kFloat32, model.cols, model.rows).transposed()
                   : TensorView::dense(storage.mutable_data_ptr(), DType::kFloat32, model.rows, model.cols)) {}

  static Widened copy_of(const TensorView& source) {
    Widened copy(source);
    convert(source, copy.matrix);
    return copy;
  }
};

// In blocks, so that the copies stay small.
void widened_gemm(const TensorView& a, const TensorView& b, const TensorView& bias, const TensorView& out) {
  constexpr int kBlock = 1024;
  for (int64_t row = 0; row < out.rows; row += kBlock) {
    const TensorView out_rows = out.slice_rows(row, at_most(out.rows - row, kBlock));
    const Widened sum(out_rows);
    if (bias.data) convert(bias, sum.matrix);
    for (int64_t k = 0; k < a.cols; k += kBlock) {
      const int count = at_most(a.cols - k, kBlock);
      aten_gemm(Widened::copy_of(a.slice_rows(row, out_rows.rows).slice_cols(k, count)).matrix,
                Widened::copy_of(b.slice_rows(k, count)).matrix, bias.data || k > 0 ? sum.matrix : TensorView{},
                sum.matrix);
    }
    convert(sum.matrix, out_rows);
  }
}

// With AMX, torch's 16-bit GEMM can read each row of `a` up to a multiple of 32 elements, and multiply the surplus
// by zeros (oneDNN issue 5717). A NaN or an infinity behind the row then makes the whole row of `out` NaN.
bool may_have_leaked_nan(const TensorView& a, const TensorView& out) {
  if (a.cols % 32 == 0) return false;
  const auto load = out.dtype == DType::kBFloat16 ? load_element<DType::kBFloat16> : load_element<DType::kFloat16>;
  for (int64_t row = 0; row < out.rows; ++row) {
    if (std::isnan(load(out.slice_rows(row, 1).data))) return true;
  }
  return false;
}

}  // namespace

int thread_count() { return static_cast<int>(torch::stable::get_num_threads()); }

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  torch::stable::parallel_for(0, count, grain, body);
}

const float* decoding_table(DType format) {
  static const auto tables = [] {
    std::array<std::array<float, 256>, 4> values;
    for (int index = 0; index < 4 * 256; ++index)
      values[index / 256][index % 256] = decode_fp8(index % 256, DType{index / 256});
    return values;
  }();
  return tables[static_cast<int>(format)].data();
}

void convert(const TensorView& from, const TensorView& to) {
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(borrow(to).get(), borrow(from).get(), /*non_blocking=*/0));
}

void gemm(const TensorView& a, const TensorView& b, const TensorView& bias, const TensorView& out) {
  if (out.rows == 0 || out.cols == 0) return;
  if (out.bytes() != 2 || a.cols == 0) return aten_gemm(a, b, bias, out);
  if (has_fast_16_bit_gemm()) {
    aten_gemm(a, b, bias, out);
    if (!may_have_leaked_nan(a, out)) return;
  }
  widened_gemm(a, b, bias, out);
}

void sum_rows(const TensorView& values, const TensorView& out) {
  if (out.cols == 0) return;
  torch::stable::Tensor result = borrow(out);
  const int64_t dim = 0;
  torch::stable::sum_out(result, borrow(values), torch::headeronly::IntHeaderOnlyArrayRef(&dim, 1), /*keepdim=*/true);
}

}  // namespace tilewright::cpu
