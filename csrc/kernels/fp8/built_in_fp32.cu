#include "kernels/fp8/built_in.cuh"

namespace tilewright::fp8 {

template const void* built_in_kernel<DType::kFloat32>(int index);

}  // namespace tilewright::fp8
