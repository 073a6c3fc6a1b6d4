// How each recipe of Float8Linear casts the operands of its three GEMMs.
#pragma once

#include "gemm/planner.h"
#include "ops/fp8/call.h"
#include "ops/mxfp8/blocking.h"

namespace tilewright::ops {

enum class Recipe { kPerTensor, kRowwise, kBlockwise, kMxfp8 };

enum Role { kInput, kWeight, kGradient };
inline constexpr int kRoles = 3;

// [lines, K]. A per-tensor cast's scales are its inverse scale, its amax, its scale and whether that was guessed.
struct Quantized {
  Tensor codes;
  Tensor scales;
  Role role;
};

struct CastRequest {
  bool plain = false;
  bool transposed = false;
  OptionalTensor scales = std::nullopt;  // of an earlier per-tensor cast of the same values
  OptionalTensor* column_sums = nullptr;
};

struct Casts {
  std::optional<Quantized> plain, transposed;
};

class RecipeCall : public Fp8Call {
 public:
  // A weight gradient sums over so many tokens at a time. Their casts are filled up with zeros.
  static constexpr int kTokenMultiple = 128;

  RecipeCall(const char* op, const Argument& model, const std::string& recipe, const OptionalTensor& guesses,
             int64_t margin)
      : Fp8Call(op, model), recipe_(parse(recipe)), margin_(margin) {
    if (!guesses) return;
    dtype({"guesses", *guesses}, ScalarType::Float);
    shape({"guesses", *guesses}, {kRoles}, "[roles]");
    guesses_ = input({"guesses", *guesses});
  }

  bool per_tensor() const { return recipe_ == Recipe::kPerTensor; }

  Casts cast(const Argument& x, Role role, const CastRequest& request) {
    narrow_floating(x);
    const TensorView values = input(x);
    const int64_t length = padded(values.rows, role);
    OptionalTensor scales = request.scales;
    if (per_tensor() && !scales) scales = zeroed(allocator.of(ScalarType::Float).empty(4));
    const auto allocate = [&](const Sizes& sizes, int64_t lines, int64_t k) {
      return Quantized{allocator.of(codes_of(role)).shaped(sizes),
                       per_tensor() ? *scales : empty_scales(lines, k, role), role};
    };
    Casts casts;
    if (request.plain) casts.plain = allocate(sizes_of(x.tensor), values.rows, values.cols);
    if (request.transposed) casts.transposed = allocate({values.cols, length}, values.cols, length);
    if (request.transposed && length > values.rows) clear_padding(*casts.transposed, values.rows);
    const TensorView sums = request.column_sums
                                ? as_view(request.column_sums->emplace(Allocator::like(x.tensor).empty(values.cols)))
                                : TensorView{};

    if (recipe_ == Recipe::kMxfp8) {
      cast_mxfp8(values, casts, sums);
    } else if (per_tensor()) {
      float* const four = data_of<float>(*scales);
      fp8::Cast problem = with_outputs(fp8::Cast::of_tensor(values, format("dtype", codes_of(role)), sums), casts);
      problem.operands.scale = four + 2;
      const auto* const guess = reinterpret_cast<const float*>(guesses_.slice_cols(role, 1).data);
      request.scales
          ? run(problem)
          : cast_per_tensor(problem, guess, rule(codes_of(role), margin_, false), {four + 1, four, four + 2, four + 3});
    } else {
      // With powers of two, a value rounds alike in the two casts.
      fp8::Cast problem = with_outputs(
          fp8::Cast::of_blocks(values, DType::kE4M3, block_of(role), rule(codes_of(role), 0, true)), casts);
      if (casts.plain) problem.options.scales.inverse = as_view(casts.plain->scales);
      if (casts.transposed) problem.options.scales_t.inverse = as_view(casts.transposed->scales);
      run(problem);
      if (sums.data) run(gemm::SegmentSum{Offsets::one_group(values.rows), values, sums});
    }
    return casts;
  }

 protected:
  static int64_t padded(int64_t rows, Role role) { return role == kWeight ? rows : round_up(rows, kTokenMultiple); }
  int feature_multiple() const { return recipe_ == Recipe::kMxfp8 ? mxfp8::kBlockSize : 16; }

  ScalarType codes_of(Role role) const {
    return per_tensor() && role == kGradient ? ScalarType::Float8_e5m2 : ScalarType::Float8_e4m3fn;
  }

  fp8::Block block_of(Role role) const {
    return recipe_ == Recipe::kRowwise ? fp8::Block::kLine : role == kWeight ? fp8::Block::kSquare : fp8::Block::kRun;
  }

  // Whether NVIDIA's library has FP8 GEMMs for this GPU, and they may be used.
  bool has_library_gemm() const {
    return executor.on_gpu() && !executor.info.amd &&
           executor.info.capability >= (recipe_ == Recipe::kMxfp8 ? 100 : 89) && recipe_ != Recipe::kBlockwise &&
           !portable_only();
  }

  // Swizzled on every device, as Blackwell needs them.
  static Blocking blocking(int64_t lines, int64_t k) { return {{lines, k}, -1, true}; }

  static mxfp8::Scales mxfp8_scales(const Quantized& cast) {
    const TensorView codes = as_flat(cast.codes);
    return blocking(codes.rows, codes.cols).view(as_flat(cast.scales));
  }

  Sizes scales_shape(int64_t lines, int64_t k, Role role) const {
    if (per_tensor()) return {4};
    return recipe_ == Recipe::kMxfp8 ? blocking(lines, k).scale_shape() : scale_shape({lines, k}, block_of(role));
  }

  ScalarType scales_dtype() const { return recipe_ == Recipe::kMxfp8 ? ScalarType::Float8_e8m0fnu : ScalarType::Float; }

  const Recipe recipe_;

 private:
  Recipe parse(const std::string& name) const {
    if (name == "delayed" || name == "current") return Recipe::kPerTensor;
    if (name == "rowwise") return Recipe::kRowwise;
    if (name == "blockwise") return Recipe::kBlockwise;
    if (name == "mxfp8") return Recipe::kMxfp8;
    fail("recipe must be delayed, current, rowwise, blockwise or mxfp8, got '", name, "'");
  }

  Tensor empty_scales(int64_t lines, int64_t k, Role role) const {
    if (recipe_ != Recipe::kMxfp8) return empty_block_scales({lines, k}, block_of(role));
    return allocator.of(scales_dtype()).shaped(scales_shape(lines, k, role));
  }

  // A cast stores no more of it than its accesses happen to cover.
  void clear_padding(Quantized cast, int64_t rows) const {
    zeroed(torch::stable::narrow(cast.codes, 1, rows, cast.codes.size(1) - rows));
    if (recipe_ == Recipe::kMxfp8) zeroed(cast.scales);
  }

  // With its padding, the transpose's rows allow the widest stores.
  static fp8::Cast with_outputs(fp8::Cast problem, const Casts& casts) {
    if (casts.plain) problem.operands.out = as_flat(casts.plain->codes);
    if (casts.transposed) problem.operands.out_t = as_view(casts.transposed->codes);
    return problem;
  }

  void cast_mxfp8(const TensorView& values, const Casts& casts, const TensorView& sums) {
    mxfp8::Quantize problem{};
    problem.format = DType::kE4M3;
    problem.choose_scale = {problem.format, mxfp8::Rounding::kCeil};
    problem.x = values;
    if (casts.plain) problem.along_rows = {as_flat(casts.plain->codes), false, mxfp8_scales(*casts.plain)};
    if (casts.transposed)
      problem.along_cols = {as_view(casts.transposed->codes).slice_cols(0, values.rows), true,
                            mxfp8_scales(*casts.transposed)};
    problem.mode = sums.data ? mxfp8::Mode::kSums : mxfp8::Mode::kPlain;
    problem.column_sums = sums;
    run(problem);
  }

  int64_t margin_;
  TensorView guesses_;
};

}  // namespace tilewright::ops
