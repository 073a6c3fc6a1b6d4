// The mainloop for operands that do not lie as wgmma wants them. A goes through registers, and B through a converter.
//
// Tile: 128 x 128, in k-tiles of 128 bytes.
// Warps: one thread claims work, and one or two issue TMA loads. A converter warpgroup rewrites B. Two consumer
// warpgroups run wgmma on 64 rows each. Pipelines: one of both operands as they are loaded, and one of B's terms.
// Order: one warpgroup walks a tile's K, and split-K partials are reduced in an order that the sizes decide.
// On an H100 the portable mainloop takes 1.5 to 2.4 times as long.
//
// A Policy has:
//   kMath, kRawBytes, kRawStages, kConvertedStages    kRawBytes is each operand's
//   begin(), schedule(scheduler)                      as for the warp-specialised mainloop
//   load_a(work, k, a, full), load_b, kProducers      a k-tile's TMA loads, and whether one thread or two issue them
//   converter()                                       with load(raw) and store(converted)
//   void load_fragments(fragments, a, warp)
//   Output, void finish(work, accumulator, warp, output)    the epilogue, and each warp's shared memory for it
#pragma once

#include "arch/tma_sm90.cuh"
#include "gemm/loader/tf32_sm90.cuh"
#include "gemm/prologue.cuh"
#include "gemm/work_sm90.cuh"

namespace tilewright::gemm {

inline constexpr int kConvertedBytes = kConvertTile * kTileKBytes;  // of one term

using ConvertAccumulator = float[kConvertTile / 2];

template <class Policy>
struct ConvertBlock {
  static constexpr int kConsumerWarps = 8, kConverterWarps = 4, kThreads = 4 * kWarpgroupThreads;
  static constexpr Math kMath = Policy::kMath;
  static constexpr int kBytes = sizeof(ElementOf<kMath>), kTileK = kTileKBytes / kBytes;

  struct Storage {
    char raw[Policy::kRawStages][2][Policy::kRawBytes];  // A, then B
    char converted[Policy::kConvertedStages][terms_of(kMath) * kConvertedBytes];
    Pipeline<Policy::kRawStages> raw_pipeline;
    Pipeline<Policy::kConvertedStages> converted_pipeline;
    WorkQueue<Work> queue;
    typename Policy::Output outputs[kConsumerWarps];
  };
  static_assert(Policy::kRawBytes % 1024 == 0 && kAlignedSharedBytes<Storage> <= 227 << 10);

  const Policy& policy;
  Storage& storage;
  PipelineState queued = {};
  PipelineState raw = {};
  PipelineState converted = {};

  TW_DEVICE void advance() {
    raw.advance(Policy::kRawStages);
    converted.advance(Policy::kConvertedStages);
  }

  template <bool kA, bool kB>
  TW_DEVICE void produce() {
    for (Work work; receive<false>(storage.queue, queued, work);) {
      for (int k_tile = 0; k_tile < k_tiles_of<kTileK>(work); ++k_tile, advance()) {
        Barrier& full = storage.raw_pipeline.begin_loads(raw, (kA + kB) * Policy::kRawBytes);
        if constexpr (kA) policy.load_a(work, k_tile * kTileK, storage.raw[raw.stage][0], full);
        if constexpr (kB) policy.load_b(work, k_tile * kTileK, storage.raw[raw.stage][1], full);
      }
    }
  }

  TW_DEVICE void convert() {
    for (Work work; receive<true>(storage.queue, queued, work);) {
      for (int k_tile = 0; k_tile < k_tiles_of<kTileK>(work); ++k_tile, advance()) {
        auto converter = policy.converter();
        storage.raw_pipeline.wait_full(raw);
        converter.load(shared_address(storage.raw[raw.stage][1]));
        storage.converted_pipeline.wait_empty(converted);
        converter.store(shared_address(storage.converted[converted.stage]));
        storage.converted_pipeline.arrive_full(converted);
        storage.raw_pipeline.arrive_empty(raw);
      }
    }
  }

  // wgmma reads a 16-bit B along N, and a TF32 one along K.
  TW_DEVICE void consume(int warp) {
    for (Work work; receive<true>(storage.queue, queued, work);) {
      ConvertAccumulator accumulator = {};
#pragma unroll 1
      for (int k_tile = 0; k_tile < k_tiles_of<kTileK>(work); ++k_tile, advance()) {
        Fragments a;
        storage.raw_pipeline.wait_full(raw);
        policy.load_fragments(a, shared_address(storage.raw[raw.stage][0]), warp);
        storage.converted_pipeline.wait_full(converted);
        multiply_fragments<kMath, kConvertTile, kBytes == 2>(
            accumulator, a, shared_address(storage.converted[converted.stage]), kConvertedBytes);
        storage.raw_pipeline.arrive_empty(raw);
        storage.converted_pipeline.arrive_empty(converted);
      }
      policy.finish(work, accumulator, warp, storage.outputs[warp]);
    }
  }
};

template <class Policy>
__global__ void __launch_bounds__(ConvertBlock<Policy>::kThreads, 1)
    convert_kernel(const __grid_constant__ Policy policy, uint32_t* counter) {
  using Block = ConvertBlock<Policy>;
  constexpr int kConsumerWarps = Block::kConsumerWarps, kProducerWarp = kConsumerWarps + Block::kConverterWarps;
  constexpr int kConverterRegisters = Block::kBytes == 2 ? 96 : 64;
  auto& storage = aligned_shared<typename Block::Storage>();
  if (threadIdx.x == 0) {
    storage.raw_pipeline.initialise(kProducerWarp, Policy::kProducers);
    storage.converted_pipeline.initialise(kConsumerWarps, Block::kConverterWarps);
    storage.queue.initialise(kProducerWarp + Policy::kProducers);
  }
  if (!policy.begin()) return;

  Block block{policy, storage};
  const int warp = warp_index();
  if (warp >= kProducerWarp) {
    cutlass::arch::warpgroup_reg_dealloc<48>();
    if (warp == kProducerWarp) {
      if (cute::elect_one_sync()) block.template produce<true, Policy::kProducers == 1>();
    } else if (Policy::kProducers == 2 && warp == kProducerWarp + 2) {
      if (cute::elect_one_sync()) block.template produce<false, true>();
    } else if (warp == kProducerWarp + 1 && cute::elect_one_sync()) {
      TileScheduler<Work> scheduler(storage.queue, 1, blockIdx.x, gridDim.x, counter);
      policy.schedule(scheduler);
      scheduler.send({});
    }
  } else if (warp >= kConsumerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<kConverterRegisters>();
    block.convert();
  } else {
    cutlass::arch::warpgroup_reg_alloc<(512 - 48 - kConverterRegisters) / 2>();
    block.consume(warp);
  }
}

template <class Policy>
void launch_convert(const Policy& policy, uint32_t* counter, const Plan& plan, Gpu& gpu) {
  using Block = ConvertBlock<Policy>;
  launch<convert_kernel<Policy>>(
      gpu, queue_launch_shape<typename Block::Storage>(plan.blocks, Block::kThreads, 1, counter), policy, counter);
}

}  // namespace tilewright::gemm
