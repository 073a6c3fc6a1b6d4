// Float8Linear's passes, an operator each: schemas, argument checks, and the GEMM that each device has.
#include "ops/fp8/recipes.h"

namespace tilewright::ops {
namespace {

// Codes, scales, and both of the transpose. A per-tensor transpose has no scales of its own.
using CastTensors = std::tuple<OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor>;

bool is_cast(const Tensor& operand) { return operand.element_size() == 1; }

class LinearCall : public RecipeCall {
 public:
  using RecipeCall::RecipeCall;

  CastTensors tensors_of(const Casts& casts) const {
    CastTensors tensors;
    auto& [codes, scales, codes_t, scales_t] = tensors;
    if (casts.plain) codes = casts.plain->codes, scales = casts.plain->scales;
    if (casts.transposed) codes_t = casts.transposed->codes;
    if (casts.transposed && !per_tensor()) scales_t = casts.transposed->scales;
    return tensors;
  }

  void check_invariance() const {
    if (per_tensor()) refuse_invariance("the recipes 'delayed' and 'current' have one scale for all tokens");
    if (!multiplies_on_hopper() && has_library_gemm()) refuse_invariance("this GPU's FP8 GEMM is cuBLAS's");
  }

  void check_features(const Argument& operand, int64_t count) const {
    if (count <= 0 || count % feature_multiple() || count > kMaxIndices)
      fail(operand, " must have a positive multiple of ", feature_multiple(), " features, at most ", kMaxIndices,
           ", got shape ", shape_text(operand.tensor.sizes()));
  }

  // Returns their count.
  int64_t check_tokens(const Argument& operand, int64_t other_features) const {
    has_rows(operand);
    const TensorView flat = as_flat(operand.tensor);
    check_features(operand, flat.cols);
    if (flat.rows > kMaxIndices ||
        !gemm::tiles_countable(larger(flat.rows, flat.cols), larger(flat.cols, other_features), 1))
      fail(operand, " must have at most ", kMaxIndices, " tokens, and the GEMMs as many tiles, got shape ",
           shape_text(operand.tensor.sizes()));
    return flat.rows;
  }

  // What an earlier call has cast.
  Quantized given(const Argument& codes, const OptionalTensor& scales, Role role, int64_t lines, int64_t k) const {
    dtype(codes, codes_of(role));
    device(codes, model_);
    check_lines(codes, lines, k);
    if (!scales) fail(codes, " must come with its scales, got None");
    check_scales(*scales, lines, k, role);
    const bool dense = codes.tensor.is_contiguous() && as_flat(codes.tensor).alignment() >= 16;
    return {dense ? codes.tensor : dense_copy(codes.tensor),
            recipe_ == Recipe::kBlockwise ? *scales : as_contiguous(*scales), role};
  }

  // Of a [lines, k] operand: as an earlier call has cast it, or cast here from its values.
  Quantized transposed(const Argument& operand, const OptionalTensor& scales, Role role, int64_t lines, int64_t k) {
    if (is_cast(operand.tensor)) return given(operand, scales, role, k, padded(lines, role));
    check_lines(operand, lines, k);
    CastRequest request{.transposed = true};
    if (per_tensor() && scales) {
      check_scales(*scales, lines, k, role);
      request.scales = as_contiguous(*scales);
    }
    return *cast(operand, role, request).transposed;
  }

  // a @ b^T + bias, in a tensor of these sizes.
  Tensor multiply(const Quantized& a, const Quantized& b, const OptionalTensor& bias, ScalarType type,
                  const Sizes& sizes) {
    const TensorView left = as_flat(a.codes);
    if (left.empty()) return zeroed(allocator.of(type).shaped(sizes));
    if (multiplies_on_hopper())
      return multiply_on_hopper(a, b, converted(bias, type), allocator.of(type).shaped(sizes));
    ScalarType formed = executor.on_gpu() ? ScalarType::BFloat16 : ScalarType::Float;
    if (has_library_gemm() && per_tensor() && !(bias && type == ScalarType::Float)) formed = type;
    const Tensor out = allocator.of(formed).shaped(sizes);
    const OptionalTensor added = converted(bias, formed);
    has_library_gemm() ? multiply_in_library(a, b, added, out) : multiply_dequantized(a, b, added, out);
    return *converted(out, type);
  }

 private:
  bool multiplies_on_hopper() const {
    const DeviceInfo& device = executor.info;
    return device.hopper_kernels && recipe_ != Recipe::kMxfp8 && (gemm::own_mainloops(device) || !has_library_gemm());
  }

  void check_lines(const Argument& operand, int64_t lines, int64_t k) const {
    const TensorView flat = as_flat(operand.tensor);
    if (flat.rows != lines || flat.cols != k)
      fail(operand, " must hold ", lines, " rows of ", k, ", got shape ", shape_text(operand.tensor.sizes()));
  }

  void check_scales(const Tensor& scales, int64_t lines, int64_t k, Role role) const {
    dtype({"scales", scales}, scales_dtype());
    device({"scales", scales}, model_);
    shape({"scales", scales}, scales_shape(lines, k, role), "[the recipe's]");
  }

  OptionalTensor converted(const OptionalTensor& tensor, ScalarType type) const {
    if (!tensor || tensor->scalar_type() == type) return tensor;
    Tensor copy = allocator.of(type).shaped(tensor->sizes());
    return torch::stable::copy_(copy, *tensor);
  }

  // The tensor cores' short accumulator is left alone only in the forward pass: gradients sum over more terms.
  static bool sums_precisely(const Quantized& a) { return a.role == kGradient; }

  static TensorView as_matrix(const Tensor& dense) {
    const TensorView flat = as_flat(dense);
    return dense_view(dense, flat.rows, flat.cols);
  }

  // One for each line.
  TensorView line_scales(const Quantized& cast) const {
    return {data_of(cast.scales), DType::kFloat32, as_flat(cast.codes).rows, 1, recipe_ == Recipe::kRowwise ? 4 : 0, 4};
  }

  Tensor multiply_on_hopper(const Quantized& a, const Quantized& b, const OptionalTensor& bias, const Tensor& result) {
    const TensorView left = as_matrix(a.codes), right = as_matrix(b.codes), out = as_matrix(result);
    if (recipe_ != Recipe::kBlockwise) {
      run(gemm::Fp8Gemm{{}, left, right, line_scales(a), line_scales(b), as_view(bias), out, sums_precisely(a)});
    } else if (b.role == kWeight) {
      run(gemm::Fp8SegmentGemm{{Offsets::one_group(left.rows), left, right.transposed(), as_view(bias), out},
                               as_view(a.scales),
                               as_view(b.scales).transposed()});
    } else {
      run(gemm::Fp8SegmentWgrad{
          Offsets::one_group(left.cols), left.cols, {left, as_view(a.scales)}, {right, as_view(b.scales)}, out});
    }
    return result;
  }

  // By torch._scaled_mm, on the chips for which we have no FP8 GEMM.
  void multiply_in_library(const Quantized& a, const Quantized& b, const OptionalTensor& bias, const Tensor& out) {
    using torch::stable::detail::from;
    const auto scales = [&](Tensor all) { return per_tensor() ? torch::stable::narrow(all, 0, 0, 1) : all; };
    const Tensor of_b = recipe_ == Recipe::kRowwise ? torch::stable::transpose(b.scales, 0, 1) : scales(b.scales);
    const auto flat = [](const Tensor& dense) { return torch::stable::view(dense, Sizes{-1, dense.sizes().back()}); };
    const bool fast = !sums_precisely(a) && recipe_ != Recipe::kMxfp8;
    StableIValue stack[] = {from(flat(a.codes)),
                            from(torch::stable::transpose(b.codes, 0, 1)),
                            from(scales(a.scales)),
                            from(of_b),
                            from(bias),
                            from(OptionalTensor()),
                            from(OptionalType(out.scalar_type())),
                            from(fast),
                            from(flat(out))};
    TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::_scaled_mm", "out", stack, TORCH_ABI_VERSION));
    torch::stable::detail::to<Tensor>(stack[0]);  // releases it
  }

  // This shows a recipe's rounding, and gains no speed.
  void multiply_dequantized(const Quantized& a, const Quantized& b, const OptionalTensor& bias, const Tensor& out) {
    const Tensor left = dequantized(a, out.scalar_type()), right = dequantized(b, out.scalar_type());
    run(gemm::Gemm{as_view(left), as_view(right).transposed(), as_view(bias), as_matrix(out)}.as_one_segment());
  }

  Tensor dequantized(const Quantized& cast, ScalarType type) {
    constexpr int kWhole = fp8::Dequantize::kWhole;
    const TensorView codes = as_matrix(cast.codes), scales = as_view(cast.scales);
    const Tensor out = allocator.of(type).empty(codes.rows, codes.cols);
    if (recipe_ == Recipe::kMxfp8) {
      run(mxfp8::Dequantize{codes, mxfp8_scales(cast), false, as_view(out)});
    } else if (per_tensor()) {
      run(fp8::Dequantize{codes.with_cols(codes.rows * codes.cols), scales, kWhole, kWhole, as_view(out)});
    } else {
      run(fp8::Dequantize::of_blocks(codes, scales, block_of(cast.role), as_view(out)));
    }
    return out;
  }
};

CastTensors float8_cast(const Tensor& x, bool is_weight, const std::string& recipe, const OptionalTensor& guesses,
                        int64_t margin, bool transposed) {
  LinearCall call("Float8Linear", {"x", x}, recipe, guesses, margin);
  call.check_tokens({"x", x}, 0);
  return call.tensors_of(call.cast({"x", x}, is_weight ? kWeight : kInput, {true, transposed}));
}

// Either operand may come cast. For `training`, it also returns the casts that it has made of x, and the scales of a
// per-tensor cast of the weight.
auto float8_linear(const Tensor& x, const OptionalTensor& x_scales, const Tensor& weight,
                   const OptionalTensor& weight_scales, const OptionalTensor& bias, ScalarType dtype,
                   const std::string& recipe, const OptionalTensor& guesses, int64_t margin, bool training,
                   bool transposed) {
  const Argument input{"input", x}, weights{"weight", weight};
  LinearCall call("Float8Linear", input, recipe, guesses, margin);
  call.rank(weights, 2, "[N, K]");
  call.narrow_floating("dtype", dtype);
  const int64_t n = weight.size(0), tokens = call.check_tokens(input, n);
  Sizes sizes = sizes_of(x);
  const int64_t k = std::exchange(sizes.back(), n);
  call.shape(weights, {n, k}, "[N, K]");
  call.check_features(weights, n);
  call.check_invariance();
  if (bias) {
    call.narrow_floating({"bias", *bias});
    call.device({"bias", *bias}, input);
    call.shape({"bias", *bias}, {n}, "[N]");
  }

  const Quantized of_weight =
      is_cast(weight) ? call.given(weights, weight_scales, kWeight, n, k) : *call.cast(weights, kWeight, {true}).plain;
  const Casts made = is_cast(x) ? Casts{} : call.cast(input, kInput, {true, transposed});
  const Quantized of_x = made.plain ? *made.plain : call.given(input, x_scales, kInput, tokens, k);
  const bool tells_scales = training && !is_cast(weight) && call.per_tensor();
  return std::tuple_cat(std::tuple(call.multiply(of_x, of_weight, bias, dtype, sizes)),
                        call.tensors_of(training ? made : Casts{}),
                        std::tuple(tells_scales ? OptionalTensor(of_weight.scales) : std::nullopt));
}

// Each operand is its transposed cast, or else its values, with the scales of a per-tensor cast of them. With it comes
// the dtype of the gradient that it is needed for. Returns the gradients of x, the weight and the bias, and the scales
// of a per-tensor cast of `grad`.
CastTensors float8_linear_backward(const Tensor& grad, const OptionalTensor& x, const OptionalTensor& x_scales,
                                   ScalarType weight_dtype, const OptionalTensor& weight,
                                   const OptionalTensor& weight_scales, ScalarType x_dtype, const std::string& recipe,
                                   const OptionalTensor& guesses, int64_t margin, int64_t k, bool wants_bias) {
  const Argument output{"grad", grad};
  LinearCall call("Float8Linear's backward", output, recipe, guesses, margin);
  const int64_t tokens = call.check_tokens(output, k);
  call.check_features(output, k);
  call.narrow_floating("x_dtype", x_dtype);
  call.narrow_floating("weight_dtype", weight_dtype);
  Sizes sizes = sizes_of(grad);
  const int64_t n = std::exchange(sizes.back(), k);

  CastTensors results;
  auto& [of_x, of_weight, of_bias, scales] = results;
  Casts casts = call.cast(output, kGradient,
                          {weight || wants_bias || !x, x.has_value(), std::nullopt, wants_bias ? &of_bias : nullptr});
  if (call.per_tensor()) scales = (casts.plain ? casts.plain : casts.transposed)->scales;
  if (weight) {
    of_x =
        call.multiply(*std::exchange(casts.plain, {}),
                      call.transposed({"weight", *weight}, weight_scales, kWeight, n, k), std::nullopt, x_dtype, sizes);
  }
  if (x)
    of_weight = call.multiply(*casts.transposed, call.transposed({"input", *x}, x_scales, kInput, tokens, k),
                              std::nullopt, weight_dtype, {n, k});
  return results;
}

// fp8_update_scales for layers. `amaxes` is [layers, roles].
void float8_update(const Tensor& amaxes, const Tensors& histories, const Tensors& scales, const Tensors& scale_invs,
                   int64_t margin) {
  Fp8Call call("Float8Linear's update", {"amaxes", amaxes});
  const int64_t layers = std::ssize(histories);
  call.same_length("scales", std::ssize(scales), "histories", layers);
  call.same_length("scale_invs", std::ssize(scale_invs), "histories", layers);
  call.shape({"amaxes", amaxes}, {layers, kRoles}, "[layers, roles]");
  const TensorView largest = call.output({"amaxes", amaxes}, ScalarType::Float);
  fp8::ScaleUpdate forward{{}, call.rule(ScalarType::Float8_e4m3fn, margin, false)},
      backward{{}, call.rule(ScalarType::Float8_e5m2, margin, false)};
  for (int64_t layer = 0; layer < layers; ++layer) {
    const auto state = [&](const char* name, const Tensors& tensors, bool is_table) {
      const Argument argument{name, tensors[layer], layer};
      const TensorView view = call.output(argument, ScalarType::Float);
      is_table ? call.shape(argument, {kRoles, std::clamp<int64_t>(view.cols, 1, INT32_MAX)}, "[roles, H]")
               : call.shape(argument, {kRoles}, "[roles]");
      return is_table ? view : view.transposed();
    };
    const TensorView history = state("amax_history", histories, true), scale = state("scale", scales, false),
                     scale_inv = state("scale_inv", scale_invs, false);
    const auto add = [&](fp8::ScaleUpdate& update, Role first, int count) {
      const auto roles = [&](const TensorView& view) {
        return fp8::StridedFloats{&element<float>(view, first, 0), view.row_stride / 4};
      };
      update.states.push_back({count, static_cast<int>(history.cols), roles(largest.slice_rows(layer, 1).transposed()),
                               roles(scale), roles(scale_inv), roles(history), history.col_stride / 4});
    };
    add(forward, kInput, 2);
    add(backward, kGradient, 1);
  }
  call.run(forward);
  call.run(backward);
}

const std::string kRecipe = "str recipe, Tensor? guesses, int margin", kFour = "Tensor?, Tensor?, Tensor?, Tensor?";

const Operators operators{
    {"_float8_cast(Tensor x, bool is_weight, " + kRecipe + ", bool transposed) -> (" + kFour + ")",
     kernel<float8_cast>()},
    {"_float8_linear(Tensor x, Tensor? x_scales, Tensor weight, Tensor? weight_scales, Tensor? bias, ScalarType "
     "dtype, " +
         kRecipe + ", bool training, bool transposed) -> (Tensor, " + kFour + ", Tensor?)",
     kernel<float8_linear>()},
    {"_float8_linear_backward(Tensor grad, Tensor? x, Tensor? x_scales, ScalarType weight_dtype, Tensor? weight, "
     "Tensor? weight_scales, ScalarType x_dtype, " +
         kRecipe + ", int in_features, bool wants_bias) -> (" + kFour + ")",
     kernel<float8_linear_backward>()},
    {"_float8_update(Tensor(a!) amaxes, Tensor(b!)[] histories, Tensor(c!)[] scales, Tensor(d!)[] scale_invs, int "
     "margin) -> ()",
     kernel<float8_update>()},
};

}  // namespace
}  // namespace tilewright::ops
