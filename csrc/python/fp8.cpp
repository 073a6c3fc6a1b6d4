#include "kernels/fp8/config.h"
#include "python/bindings.h"

namespace tilewright {
namespace {

namespace py = pybind11;
using namespace py::literals;
using namespace fp8;

py::dict describe(const Plan& plan, const Work& work) {
  const Geometry& geometry = plan.spec.geometry;
  const auto [load, store, store_t] = plan.spec.widths;
  return py::dict("name"_a = plan.built_in == Plan::kNvrtc ? "nvrtc" : "built-in",
                  "tile"_a = py::make_tuple(geometry.rows(), geometry.cols()), "blocks"_a = work.tiles(geometry),
                  "workspace_bytes"_a = workspace_bytes(work), "access_bytes"_a = py::make_tuple(load, store, store_t),
                  "threads"_a = plan.spec.threads(), "halo"_a = plan.spec.halo != Halo{},
                  "estimated_us"_a = plan.microseconds);
}

// A call as the planner sees it. It looks at addresses for their alignment and never reads through them.
class Call {
 public:
  Call(Mode mode, Element input, Fp8 format, Block block, const Plane& activation_input, std::vector<Operands> operands,
       bool batched)
      : operands_(std::move(operands)), batched_(batched) {
    std::tie(options_.mode, options_.input, options_.format, options_.block, options_.activation_input) =
        std::tie(mode, input, format, block, activation_input);
    for (Operands& tensor : operands_) simplify(options_, tensor);
  }

  py::dict plan(const DeviceInfo& device, bool built_in_only) const {
    if (const std::optional<RowPlan> rows = row_plan(work())) {
      return py::dict("name"_a = "built-in rows", "blocks"_a = rows->blocks,
                      "tile"_a = py::make_tuple(rows->threads / rows->threads_per_row, operands_[0].cols));
    }
    return describe(plan_for(work(), device, built_in_only ? NvrtcUse::kNever : nvrtc_use(device)), work());
  }

  // Each as (description, source), in the order that _fp8_pin_candidate counts in.
  py::list candidates(const DeviceInfo& device) const {
    py::list result;
    if (row_plan(work())) return result;
    for_each_candidate(work(), device, nvrtc_use(device), [&](const Plan& plan) {
      result.append(py::make_tuple(describe(plan, work()), source_of(plan.spec)));
    });
    return result;
  }

 private:
  Work work() const { return Work(options_, operands_, batched_); }

  Options options_{};
  std::vector<Operands> operands_;
  bool batched_;
};

}  // namespace

void bind_fp8(py::module_ module) {
  py::enum_<Mode>(module, "Mode")
      .value("move", Mode::kMove)
      .value("scale", Mode::kScale)
      .value("sums", Mode::kSums)
      .value("activation_sums", Mode::kActivationSums)
      .value("blocks", Mode::kBlocks);
  py::enum_<Element>(module, "Element")
      .value("bfloat16", Element::kBFloat16)
      .value("float16", Element::kFloat16)
      .value("float32", Element::kFloat32)
      .value("uint8", Element::kByte);
  py::enum_<Fp8>(module, "Format")
      .value("float8_e4m3fn", Fp8::kE4M3)
      .value("float8_e5m2", Fp8::kE5M2)
      .value("float8_e4m3fnuz", Fp8::kE4M3Fnuz)
      .value("float8_e5m2fnuz", Fp8::kE5M2Fnuz);
  py::enum_<Block>(module, "Block")
      .value("run", Block::kRun)
      .value("square", Block::kSquare)
      .value("line", Block::kLine);

  py::class_<Plane>(module, "Plane")
      .def(py::init([](uintptr_t address, int64_t layer_stride, int64_t row_stride, int64_t col_stride) {
        return Plane{reinterpret_cast<char*>(address), row_stride, col_stride, layer_stride};
      }));
  py::class_<Operands>(module, "Operands")
      .def(py::init([](int64_t layers, int64_t rows, int64_t cols, Plane x, Plane out, Plane out_t) {
        return Operands{layers, rows, cols, x, out, out_t, nullptr, nullptr};
      }));
  py::class_<Call>(module, "Call")
      .def(py::init<Mode, Element, Fp8, Block, const Plane&, std::vector<Operands>, bool>())
      .def("plan", &Call::plan, "device"_a, "built_in_only"_a = false)
      .def("candidates", &Call::candidates, "device"_a);
  module.attr("batch_capacity") = BatchJob::kCapacity;
}

}  // namespace tilewright
