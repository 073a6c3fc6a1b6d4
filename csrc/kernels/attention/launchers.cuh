// What dispatch.cu launches.
#pragma once

#include "arch/conversions.cuh"
#include "core/with_constant.h"
#include "kernels/attention/accumulators.cuh"
#include "kernels/attention/config.h"
#include "kernels/attention/scoring.h"
#include "runtime/launch.cuh"

namespace tilewright::attention {

// Checks the layout's bounds, gives it the tables of its ranges, and writes the rows that belong to no sequence.
// Returns a word that will be 1 if the bounds are valid. If not, it will be 0 and every row NaN. Returns null, and does
// nothing, for a layout without bounds.
const uint32_t* check_bounds(Forward& problem, Gpu& gpu);
const uint32_t* check_bounds(Backward& problem, const BackwardPlan& plan, Gpu& gpu);

// What the splits of decoding leave to be merged: [B, H, Sq, splits, D] and [B, H, Sq, splits].
struct Partials {
  int splits;
  float* out;
  float* lse;
};

// What the forward kernels without TMA are all given.
struct ForwardParameters {
  Layout layout;
  Schedule schedule;
  Heads q, k, v, out;
  float* lse;
  Scoring scoring;
  const uint32_t* bounds_valid;

  static ForwardParameters of(const Forward& problem, const Plan& plan, const uint32_t* bounds_valid) {
    const Scoring scoring = Scoring::of(problem.scale, problem.softcap).for_maximum();
    return {
        problem.layout, plan.schedule, problem.q, problem.k, problem.v, problem.out, static_cast<float*>(problem.lse),
        scoring,        bounds_valid};
  }
};

struct Workspace {
  const uint32_t* bounds_valid;
  // Laid out as lse is.
  float* log2_totals;  // lse in base 2, and +inf for a row without keys, so that its weights are 0
  float* deltas;       // the sum of dO * O, less lse's gradient
  GlobalAccumulator dq_accumulator;
  GlobalAccumulator dkv_accumulator;  // dV's slabs and then dK's, if several items share a key block
  uint32_t* claimed;                  // of each pass
  uint32_t* dq_semaphores;            // null if the order of additions is free
  uint32_t* dkv_semaphores;
};

void prepare_statistics(const Backward& problem, const Workspace& workspace, Gpu& gpu);
// Scales and rounds every gradient that has a GlobalAccumulator.
void convert_accumulators(const Backward& problem, const BackwardPlan& plan, const Workspace& workspace, Gpu& gpu);

void launch_forward(const Forward& problem, const Plan& plan, const Partials& partials, const uint32_t* bounds_valid,
                    Gpu& gpu);
void launch_two_passes(const Forward& problem, const Plan& plan, const uint32_t* bounds_valid, Gpu& gpu);
void merge_splits(const Forward& problem, const Partials& partials, const uint32_t* bounds_valid, Gpu& gpu);
void launch_backward(const Backward& problem, const BackwardPlan& plan, const Workspace& workspace, Gpu& gpu);

void launch_forward_sm90(const Forward& problem, const Plan& plan, const uint32_t* bounds_valid, Gpu& gpu);
void launch_backward_sm90(const Backward& problem, const BackwardPlan& plan, const Workspace& workspace, Gpu& gpu);
void launch_grad_keys_sm90(const Backward& problem, const BackwardPlan& plan, const Workspace& workspace, Gpu& gpu);
void launch_grad_queries_sm90(const Backward& problem, const Plan& plan, const Workspace& workspace, Gpu& gpu);

// Calls body.template operator()<kRoomy>(). Not every kernel has a roomy form.
template <bool kHasRoomy, class Body>
void with_room(const Plan& plan, Body&& body) {
  if constexpr (kHasRoomy && !kForAmd) {
    if (plan.roomy) return body.template operator()<true>();
  }
  body.template operator()<false>();
}

// Calls body.template operator()<T, kExtras>().
template <class Body>
void with_type_and_extras(const Layout& layout, Body&& body) {
  with_half_dtype(layout.dtype, [&]<DType kDType>() {
    with_constant<false, true>(layout.has_extras(),
                               [&]<bool kExtras>() { body.template operator()<TypeOf<kDType>, kExtras>(); });
  });
}

}  // namespace tilewright::attention
