// Makes the table of problems, and runs CUTLASS on it. For segments a kernel fills it, so nothing waits for the GPU.
#include "gemm/cutlass/table_sm80.cuh"

#include "gemm/prologue.cuh"

namespace tilewright::gemm {
namespace {

constexpr int kThreads = 256;

TW_DEVICE void set_panels(const CutlassTable& table, int entry, const Gemm& gemm) {
  const int panels = panels_of(gemm.b.cols);
  for (int panel = 0; panel < panels; ++panel) table.set(entry * panels + panel, panel_of(gemm, panel));
}

__global__ void __launch_bounds__(kThreads)
    segment_table_kernel(const __grid_constant__ SegmentGemm problem, const __grid_constant__ CutlassTable table) {
  const Offsets& ptr = problem.ptr;
  const bool valid = begin_gemm(ptr, problem.out);
  for (int group = grid_thread(); group < ptr.groups(); group += grid_threads()) {
    const int64_t begin = valid ? ptr[group] : 0, rows = valid ? ptr[group + 1] - begin : 0;
    set_panels(table, group, rows_of(problem, group, begin, rows));
  }
}

// Entry g is the first piece of group g, and entry G + r the piece that runs on into range r, if any.
__global__ void __launch_bounds__(kThreads)
    wgrad_table_kernel(const __grid_constant__ SegmentWgrad problem, const __grid_constant__ SplitKTarget target,
                       const __grid_constant__ CutlassTable table) {
  const int groups = problem.ptr.groups();
  const TensorView& out = target.out;
  // An empty sum is no problem at all, since TMA cannot describe it.
  const auto set = [&](int entry, const Piece& piece) {
    Gemm gemm =
        sum_of(problem.left, problem.right, piece.begin, piece.rows, destination(target, piece.group, piece.slot));
    if (piece.rows == 0) gemm.out.rows = 0;
    set_panels(table, entry, gemm);
  };
  const Piece nothing{0, 0, 0, -1};
  if (!begin_split_k(target)) {
    for (int entry = grid_thread(); entry < groups + target.partition.ranges; entry += grid_threads())
      set(entry, nothing);
    return;
  }
  const RowRanges ranges(target.ptr, target.partition);
  for (int range = grid_thread(); range < target.partition.ranges; range += grid_threads()) {
    set(groups + range, nothing);
    ranges.for_each_piece(range, [&](const Piece& piece) {
      set(piece.slot == RowRanges::head_slot(range) ? groups + range : piece.group, piece);
    });
  }
  for (int group = 0; group < groups; ++group) {
    if (problem.ptr[group] == problem.ptr[group + 1])
      fill_rows(out, group * out.rows, (group + 1) * out.rows, Fill::kZero);
  }
}

// A short table travels as a kernel's argument, which is quicker than a copy.
struct ShortTable {
  uint32_t words[1000];
};

__global__ void __launch_bounds__(kThreads)
    short_table_kernel(const __grid_constant__ ShortTable table, uint32_t* to, int words) {
  for (int word = threadIdx.x; word < words; word += kThreads) to[word] = table.words[word];
}

char* upload_table(const std::vector<char>& bytes, Gpu& gpu) {
  if (bytes.size() > sizeof(ShortTable)) return static_cast<char*>(gpu.upload(bytes.data(), bytes.size()));
  ShortTable table{};
  std::memcpy(table.words, bytes.data(), bytes.size());
  void* const to = gpu.scratch(bytes.size());
  launch<short_table_kernel>(gpu, {dim3(1), kThreads}, table, static_cast<uint32_t*>(to), bytes.size() / 4);
  return static_cast<char*>(to);
}

template <Kernel kKernel, Math... kMaths>
void run_if_planned(const CutlassTable& table, const Plan& plan, Gpu& gpu) {
  if (plan.kernel != kKernel) return;
  with_constant<kMaths...>(plan.math, [&]<Math kMath>() { launch_cutlass<kKernel, kMath>(table, plan, gpu); });
}

void run(const CutlassTable& table, const Plan& plan, Gpu& gpu) {
  run_if_planned<Kernel::kCutlassSm80, Math::kBFloat16, Math::kFloat16, Math::kTf32, Math::kFloat64>(table, plan, gpu);
#if TILEWRIGHT_HOPPER
  run_if_planned<Kernel::kCutlassSm90, Math::kBFloat16, Math::kFloat16, Math::kFloat64>(table, plan, gpu);
#endif
#if TILEWRIGHT_BLACKWELL
  run_if_planned<Kernel::kCutlassSm100, Math::kBFloat16, Math::kFloat16>(table, plan, gpu);
#endif
}

CutlassTable new_table(int64_t entries, int64_t cols, Layout layout, bool has_bias, Gpu& gpu) {
  const int count = entries * panels_of(cols);
  return {static_cast<char*>(gpu.scratch(CutlassTable::bytes(count))), count, layout, has_bias};
}

}  // namespace

void launch_cutlass(const SegmentGemm& problem, const Plan& plan, Gpu& gpu) {
  const CutlassTable table =
      new_table(problem.ptr.groups(), problem.out.cols, *cutlass_layout(as_gemm(problem)), problem.bias.data, gpu);
  launch<segment_table_kernel>(gpu, {dim3(gpu.info.sm_count), kThreads}, problem, table);
  run(table, plan, gpu);
}

void launch_cutlass(const SegmentWgrad& problem, const SplitKTarget& target, const Plan& plan, Gpu& gpu) {
  const Layout layout = *cutlass_layout(as_gemm(problem));
  const CutlassTable table =
      new_table(problem.ptr.groups() + plan.partition.ranges, problem.out.cols, layout, false, gpu);
  launch<wgrad_table_kernel>(gpu, {dim3(gpu.info.sm_count), kThreads}, problem, target, table);
  run(table, plan, gpu);
}

void launch_cutlass(const std::vector<Gemm>& panels, Layout layout, const Plan& plan, Gpu& gpu) {
  std::vector<char> entries(CutlassTable::bytes(panels.size()));
  CutlassTable table{entries.data(), static_cast<int>(panels.size()), layout, panels[0].bias.data != nullptr};
  for (int index = 0; index < table.count; ++index) table.set(index, panels[index]);
  table.data = upload_table(entries, gpu);
  run(table, plan, gpu);
}

}  // namespace tilewright::gemm
