// The gate and its gradients as passes of their own.
#include "kernels/moe/gate_runs.cuh"

namespace tilewright::moe {
namespace {

constexpr int kDotLanes = 8;

template <class R>
__global__ void __launch_bounds__(kPassThreads) gate(Gate call, Spans spans) {
  const auto place = spans.begin();
  const int64_t col = (place.span * spans.lanes + place.lane) * R::kCols;
  if (place.row >= spans.rows || col >= call.activated.cols) return;
  const auto inputs = GateInputs<R>::load(call.first, call.gating.interleaved, place.row, col);
  call.gating.with_unit<typename R::Real>(
      call.gating.limit, [&](auto unit) { R::at(call.activated, place.row, col) = inputs.activated(unit); });
}

template <class R>
__global__ void __launch_bounds__(kPassThreads) gate_backward(GateBackward call, Spans spans) {
  using Real = typename R::Real;
  const auto place = spans.begin();
  const int64_t row = place.row, begin = place.span * kDotCols;
  const int64_t end = row < spans.rows ? smaller(begin + kDotCols, call.weighted.cols) : 0;
  Real dot = 0;
#pragma unroll 1
  for (int64_t col = begin + place.lane * R::kCols; col < end; col += kDotLanes * R::kCols) {
    const auto inputs = GateInputs<R>::load(call.first, call.gating.interleaved, row, col);
    const auto grad = R::at(call.weighted, row, col);
    const Real weight = element<Real>(call.row_weights, row, 0);
    call.gating.with_unit<Real>(call.gating.limit, [&](auto unit) {
      const auto gradients = inputs.gradients(unit, grad, weight);
      gradients.store(call.grad_first, call.weighted, call.gating.interleaved, row, col);
      dot += gradients.dot;
    });
  }
  dot = sum_over_lanes<kDotLanes>(dot);
  if (row < spans.rows && place.lane == 0) element<Real>(call.dots, row, place.span) = dot;
}

}  // namespace

void run_on_gpu(const Gate& problem, Gpu& gpu) {
  with_run({problem.first, problem.activated}, [&]<class R>(R) {
    const Spans spans = Spans::of(problem.activated, R::kCols, 1);
    launch<gate<R>>(gpu, spans.launch_shape(), problem, spans);
  });
}

void run_on_gpu(const GateBackward& problem, Gpu& gpu) {
  with_run({problem.first, problem.grad_first, problem.weighted}, [&]<class R>(R) {
    const Spans spans(problem.dots.rows, problem.dots.cols, kDotLanes);
    launch<gate_backward<R>>(gpu, spans.launch_shape(), problem, spans);
  });
}

}  // namespace tilewright::moe
