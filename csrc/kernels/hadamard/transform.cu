// One kernel for the whole family. A block keeps a piece of a row in registers from its load to its store, and the
// piece's weights and signs from one row to the next.
#include "kernels/common/launchers.cuh"
#include "kernels/hadamard/butterflies.cuh"

namespace tilewright::hadamard {
namespace {

struct Job {
  Transform problem;
  int teams;
  int slots;
  uint32_t pieces;
  int64_t row_step;
  float scale;
  float reciprocal_cols;
};

template <Element kElement, Source kSource, Config kConfig>
class Piece {
 public:
  TW_DEVICE explicit Piece(const Job& job)
      : job_(job),
        problem_(job.problem),
        slot_(threadIdx.x / kTeamLanes / job.teams),
        team_(threadIdx.x / kTeamLanes % job.teams),
        col_((int64_t{blockIdx.x % job.pieces} * job.teams + team_) * kChunks * kChunkCols + lane_col()),
        cols_left_(slot_ < job.slots ? at_most(problem_.cols - col_, kChunks * kChunkCols) : 0) {}

  TW_DEVICE void run() {
    int64_t first_row = int64_t{blockIdx.x / job_.pieces} * job_.slots;
    prefetch(problem_.weight.data, problem_.weight.col_stride);
    prefetch(problem_.signs.data, problem_.signs.stride);
    prefetch_row(first_row + slot_);
    let_next_kernel_start();
    wait_for_previous_kernel();

    read_factors();
    for (int lap = 0; first_row < problem_.rows; first_row += job_.row_step, lap ^= 1) {
      if constexpr (kConfig != Config::kShort) prefetch_row(first_row + job_.row_step + slot_);
      transform(first_row + slot_, lap);
    }
  }

 private:
  static constexpr int kChunks = chunks_of(kConfig), kBytes = element_bytes(kElement);
  static constexpr bool kAligned = kConfig != Config::kAnyLayout;
  using Elements = EightElements<kElement>;

  TW_DEVICE static int lane_col() { return threadIdx.x % kTeamLanes * kLaneCols; }

  TW_DEVICE void prefetch(char* row, int64_t stride) const {
#pragma unroll
    for (int col = 0; col < kChunks * kChunkCols; col += kChunkCols) {
      if (kAligned && row && col < cols_left_) prefetch_to_l2(row + (col_ + col) * stride);
    }
  }

  TW_DEVICE void prefetch_row(int64_t row) const {
    if (row >= problem_.rows || lane_col() * kBytes % (2 * kSectorBytes)) return;
    prefetch(problem_.x.at(0, row, 0), kBytes);
    if constexpr (has_other(kSource)) prefetch(problem_.other.at(0, row, 0), kBytes);
  }

  template <Element kStored, int kCount>
  TW_DEVICE static void load(EightElements<kStored> (&chunks)[kCount], const Plane& plane, int64_t row, int64_t col,
                             int cols_left) {
    const int64_t stride = kAligned ? element_bytes(kStored) : plane.col_stride;
    char* const first = as_base_address(plane.data + row * plane.row_stride + col * stride);
#pragma unroll
    for (int chunk = 0; chunk < kCount; ++chunk) {
      chunks[chunk] = EightElements<kStored>::template load<kAligned>(first + chunk * kChunkCols * stride, stride,
                                                                      cols_left - chunk * kChunkCols);
    }
  }

  template <Element kStored>
  TW_DEVICE void read_weights() {
    EightElements<kStored> stored[kChunks];
    load(stored, problem_.weight, 0, col_, cols_left_);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) factors_[chunk] = stored[chunk].widened();
  }

  template <int kSignBytes>
  TW_DEVICE void apply_aligned_signs() {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      uint32_t words[2 * kSignBytes] = {};
      const char* const first = problem_.signs.data + (col_ + chunk * kChunkCols) * kSignBytes;
#pragma unroll
      for (int word = 0; word < 2 * kSignBytes; word += 4) {
        if (chunk * kChunkCols < cols_left_) load_words<kSignBytes == 1 ? 8 : 16>(words + word, first + 4 * word);
      }
#pragma unroll
      for (int col = 0; col < kLaneCols; ++col) {
        const int byte = (col + 1) * kSignBytes - 1;
        flip(factors_[chunk][col], words[byte / 4] << (24 - byte % 4 * 8));
      }
    }
  }

  TW_DEVICE static void flip(float& value, uint32_t sign) { value = from_bits(to_bits(value) ^ (sign & ~kMagnitudeBits)); }

  // Rounding is symmetric, so a sign may go into the norm's weight, or else into the transform's scale.
  TW_DEVICE void read_factors() {
    if constexpr (is_norm(kSource)) {
      if (problem_.weight_element == Element::kBFloat16) read_weights<Element::kBFloat16>();
      if (problem_.weight_element == Element::kFloat16) read_weights<Element::kFloat16>();
      if (problem_.weight_element == Element::kFloat32) read_weights<Element::kFloat32>();
    } else {
      for_each_value([&](int chunk, int col) { factors_[chunk][col] = is_inverse() ? 1 : job_.scale; });
    }
    const Signs& signs = problem_.signs;
    if (!signs.data) return;
    if constexpr (kAligned) {
      if (signs.bytes == 1) apply_aligned_signs<1>();
      if (signs.bytes == 2) apply_aligned_signs<2>();
      if (signs.bytes == 4) apply_aligned_signs<4>();
      if (signs.bytes == 8) apply_aligned_signs<8>();
    } else {
      for_each_value([&](int chunk, int col) {
        if (chunk * kChunkCols < cols_left_) flip(factors_[chunk][col], signs.bit(col_ + chunk * kChunkCols + col));
      });
    }
  }

  TW_DEVICE bool is_inverse() const { return kSource == Source::kPlain && problem_.inverse; }

  template <class Body>
  TW_DEVICE static void for_each_value(Body body) {
#pragma unroll
    for (int index = 0; index < kChunks * kLaneCols; ++index) body(index / kLaneCols, index % kLaneCols);
  }

  // What the norm or the transform starts from.
  template <int kCount>
  TW_DEVICE void read_source(Elements (&chunks)[kCount], int64_t row, int64_t col, int cols_left) const {
    load(chunks, problem_.x, row, col, cols_left);
    if constexpr (has_other(kSource)) {
      Elements others[kCount];
      load(others, problem_.other, row, col, cols_left);
#pragma unroll
      for (int chunk = 0; chunk < kCount; ++chunk) {
        EightValues values = chunks[chunk].widened();
        const EightValues other = others[chunk].widened();
#pragma unroll
        for (int index = 0; index < kLaneCols; ++index) {
          values[index] = kSource == Source::kSwiglu ? swiglu(values[index], other[index]) : values[index] + other[index];
        }
        chunks[chunk] = Elements::nearest(values);
      }
    }
  }

  TW_DEVICE static float sum_of_squares(const Elements (&run)[kMaxChunks]) {
    float sums[kMaxChunks] = {};
#pragma unroll
    for (int chunk = 0; chunk < kMaxChunks; ++chunk) {
      for (const float value : run[chunk].widened().values) sums[chunk] = math::multiply_add(value, value, sums[chunk]);
    }
    return sum_over_lanes<kTeamLanes>((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  // Squares are summed by runs of four chunks in every layout, so their order depends on the width alone.
  TW_DEVICE float reciprocal_rms(const Elements (&own)[kChunks], int64_t row, bool active, int lap) const {
    __shared__ float sums_by_lap[2][kMaxNormWidth / kRunCols];
    const int cols = problem_.cols, runs = ceil_div(cols, kRunCols);
    float* const run_sums = sums_by_lap[lap] + (active ? slot_ * runs : 0);
    const auto keep = [&](int run, float sum) {
      if (active && run < runs && lane_col() == 0) run_sums[run] = sum;
    };
    bool summed = false;
    if constexpr (kChunks == kMaxChunks) {
      if ((summed = job_.pieces == 1)) keep(team_, sum_of_squares(own));
    }
#pragma unroll 1
    for (int first = 0; !summed && first < runs; first += job_.teams) {
      const int col = (first + team_) * kRunCols + lane_col();
      Elements run[kMaxChunks];
      read_source(run, row, col, active ? cols - col : 0);
      keep(first + team_, sum_of_squares(run));
    }
    __syncthreads();
    float total = 0;
    for (int run = 0; run < runs; ++run) total += run_sums[run];
    return math::reciprocal_root(math::multiply_add(total, job_.reciprocal_cols, problem_.eps));
  }

  TW_DEVICE void transform(int64_t row, int lap) const {
    const bool active = row < problem_.rows && slot_ < job_.slots;
    const int cols_left = active ? cols_left_ : 0;
    const auto store = [&](char* matrix, int chunk, const Elements& elements) {
      char* const first = as_base_address(matrix + (row * problem_.cols + col_) * kBytes);
      elements.template store<kAligned>(first + chunk * kChunkCols * kBytes, cols_left - chunk * kChunkCols);
    };

    Elements source[kChunks];
    read_source(source, row, col_, cols_left);
    float norm_factor = 1;
    if constexpr (is_norm(kSource)) norm_factor = reciprocal_rms(source, row, active, lap);
    EightValues chunks[kChunks];
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if constexpr (kSource == Source::kAddNorm) store(problem_.sum, chunk, source[chunk]);
      chunks[chunk] = source[chunk].widened();
      if constexpr (is_norm(kSource)) {
#pragma unroll
        for (int col = 0; col < kLaneCols; ++col) {
          chunks[chunk][col] = math::multiply(math::multiply(chunks[chunk][col], norm_factor), factors_[chunk][col]);
        }
        chunks[chunk] = Elements::nearest(chunks[chunk]).widened();
      }
    }

    if (problem_.block > 1) {
      const auto scale = [&](auto factor) {
        for_each_value([&](int chunk, int col) { chunks[chunk][col] = math::multiply(chunks[chunk][col], factor(chunk, col)); });
      };
      const auto by_column = [&](int chunk, int col) { return factors_[chunk][col]; };
      if (is_norm(kSource) || is_inverse()) {
        scale([&](int, int) { return job_.scale; });
      } else {
        scale(by_column);
      }
      butterflies(chunks, problem_.block, team_);
      if (is_inverse()) scale(by_column);
    }
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) store(problem_.out, chunk, Elements::nearest(chunks[chunk]));
  }

  const Job& job_;
  const Transform& problem_;
  int slot_;
  int team_;
  int64_t col_;
  int cols_left_;
  EightValues factors_[kChunks] = {};
};

template <Element kElement, Source kSource, Config kConfig>
__global__ void TW_LAUNCH_BOUNDS(kMaxTeams* kTeamLanes, kConfig == Config::kShort ? 4 : 2)
    transform_kernel(const __grid_constant__ Job job) {
  Piece<kElement, kSource, kConfig>(job).run();
}

}  // namespace

void run_on_gpu(const Transform& problem, Gpu& gpu) {
  if (problem.rows == 0 || problem.cols == 0) return;
  const Plan plan = plan_for(problem, gpu.info);
  const LaunchShape shape = early_launch(plan.pieces * plan.row_blocks, plan.threads);
  const Job job{problem,         plan.teams,         plan.slots, static_cast<uint32_t>(plan.pieces), plan.row_blocks * plan.slots,
                problem.scale(), 1.f / problem.cols};
  with_float_element(problem.element, [&]<Element kElement>() {
    with_source(problem.source, [&]<Source kSource>() {
      with_constant<Config::kShort, Config::kLong, Config::kAnyLayout>(plan.config, [&]<Config kConfig>() {
        if (const int c = tune("H_CARVE", -2); c > -2) cudaFuncSetAttribute(transform_kernel<kElement, kSource, kConfig>, cudaFuncAttributePreferredSharedMemoryCarveout, c);
        launch<transform_kernel<kElement, kSource, kConfig>>(gpu, shape, job);
      });
    });
  });
}

}  // namespace tilewright::hadamard
