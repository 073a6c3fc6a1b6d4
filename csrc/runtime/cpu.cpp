#include "runtime/cpu.h"

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#include <torch/csrc/stable/ops.h>

#include <cmath>

#include "core/element.h"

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

torch::stable::Tensor borrow(const Matrix& matrix) {
  const int64_t sizes[] = {matrix.rows, matrix.cols};
  const int64_t strides[] = {matrix.row_stride, matrix.col_stride};
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob(matrix.data, 2, sizes, strides, 0, shim_dtype(matrix.dtype),
                                                            aoti_torch_device_type_cpu(), -1, &handle));
  return torch::stable::Tensor(handle);
}

// out = a @ b + addend, where the addend is absent, one row, or `out` itself.
void aten_gemm(const Matrix& a, const Matrix& b, const Matrix& addend, const Matrix& out) {
  if (addend.data) {
    const auto result = borrow(out), added = addend.data == out.data ? result : borrow(addend);
    TORCH_ERROR_CODE_CHECK(aoti_torch_cpu_addmm_out(result.get(), added.get(), borrow(a).get(), borrow(b).get(), 1, 1));
  } else {
    TORCH_ERROR_CODE_CHECK(aoti_torch_cpu_mm_out(borrow(out).get(), borrow(a).get(), borrow(b).get()));
  }
}

void convert(const Matrix& from, const Matrix& to) {
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(borrow(to).get(), borrow(from).get(), /*non_blocking=*/0));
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
  Matrix matrix;

  explicit Widened(const Matrix& model)
      : storage(torch::stable::empty({model.rows * model.cols}, torch::headeronly::ScalarType::Float)),
        matrix(model.is_transposed()
                   ? Matrix::dense(storage.mutable_data_ptr(), DType::kFloat32, model.cols, model.rows).transposed()
                   : Matrix::dense(storage.mutable_data_ptr(), DType::kFloat32, model.rows, model.cols)) {}

  static Widened copy_of(const Matrix& source) {
    Widened copy(source);
    convert(source, copy.matrix);
    return copy;
  }
};

// In blocks, so that the copies stay small.
void widened_gemm(const Matrix& a, const Matrix& b, const Matrix& bias, const Matrix& out) {
  constexpr int kBlock = 1024;
  for (int64_t row = 0; row < out.rows; row += kBlock) {
    const Matrix out_rows = out.slice_rows(row, at_most(out.rows - row, kBlock));
    const Widened sum(out_rows);
    if (bias.data) convert(bias, sum.matrix);
    for (int64_t k = 0; k < a.cols; k += kBlock) {
      const int count = at_most(a.cols - k, kBlock);
      aten_gemm(Widened::copy_of(a.slice_rows(row, out_rows.rows).slice_cols(k, count)).matrix,
                Widened::copy_of(b.slice_rows(k, count)).matrix, bias.data || k > 0 ? sum.matrix : Matrix{},
                sum.matrix);
    }
    convert(sum.matrix, out_rows);
  }
}

// With AMX, torch's 16-bit GEMM can read each row of `a` up to a multiple of 32 elements, and multiply the surplus
// by zeros (oneDNN issue 5717). A NaN or an infinity behind the row then makes the whole row of `out` NaN.
bool may_have_leaked_nan(const Matrix& a, const Matrix& out) {
  if (a.cols % 32 == 0) return false;
  const auto load = out.dtype == DType::kBFloat16 ? load_element<Element::kBFloat16> : load_element<Element::kFloat16>;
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

void gemm(const Matrix& a, const Matrix& b, const Matrix& bias, const Matrix& out) {
  if (out.rows == 0 || out.cols == 0) return;
  if (element_bytes(out.dtype) != 2 || a.cols == 0) return aten_gemm(a, b, bias, out);
  if (has_fast_16_bit_gemm()) {
    aten_gemm(a, b, bias, out);
    if (!may_have_leaked_nan(a, out)) return;
  }
  widened_gemm(a, b, bias, out);
}

void sum_rows(const Matrix& values, const Matrix& out) {
  if (out.cols == 0) return;
  torch::stable::Tensor result = borrow(out);
  const int64_t dim = 0;
  torch::stable::sum_out(result, borrow(values), torch::headeronly::IntHeaderOnlyArrayRef(&dim, 1), /*keepdim=*/true);
}

}  // namespace tilewright::cpu
