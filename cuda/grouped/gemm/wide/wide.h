// The wide family: the gemm family's product for wide groups, on Hopper. It shares
// that family's terms, tilings and label masks.
//
// Its kernels are persistent, with one block on each multiprocessor, and warp-specialised:
//
//   producer warpgroup             pipeline of buffers            2 consumer warpgroups
//   finds tiles, starts copies --> [ full | full | empty ] -->    wgmma, 64 or 128 columns
//
// So a tile's set-up and loads run beside the products of earlier ones. Channels lie in *planes* of
// 128 bytes: swizzled slots, from a multiple of 1024.
//
// On an H100 the tensor pipe limits a 3x3 window on 512 channels, 82% busy. Its kernel gradient
// waits for the L1 pipe, 74% busy, with the tensor pipe at 63%. On 64 channels no unit is full: the
// L1 pipe is 56% busy and the tensor pipe 42%. Nor is one in int8 on 128 channels, with both near
// 35%: warps wait for instructions as long as for memory.
#pragma once

#include "cuda/grouped/gemm/gather_plan.h"
#include "cuda/grouped/gemm/grad_plan.h"

namespace rrconv::wide {

using namespace gemm;

constexpr int kPlaneVectors = 8, kPlaneAlignment = 1024;
constexpr int kSlotBytes = kPlaneVectors * kVectorBytes;
constexpr int kConsumers = 2, kSharedBytes = 227 << 10;

constexpr int kColumnCounts[] = {128, 64};
RR_HOST_DEVICE constexpr GatherShape GatherShapeOf(int columns) { return {1, columns / 8, true}; }
RR_HOST_DEVICE constexpr GradShape GradShapeOf(int columns) {
  return {columns == 64 ? 10 : 6, columns / 8};
}

// In TF32 a kernel gradient has 64 columns, which leave its producers the registers for this many
// rows.
constexpr int kMostTf32Rows = 64;

// Of the weights of one tap and one plane.
RR_HOST_DEVICE constexpr int WeightTileBytes(int columns) {
  return kPlaneVectors * columns * kVectorBytes;
}

// Offsets in shared memory. Each buffer has two barriers, one for being full and one for being
// empty.
struct PipelineLayout {
  int barriers, first, bytes, count;
};
constexpr int kMaxBuffers = 8, kBarrierBytes = 8;

// A stage is a plane of a chunk's box, and has a tile of weights for each tap.
struct GatherLayout {
  PipelineLayout boxes, weights;
  int bits, rows;  // in a box's buffer
  int offsets, patches, slots, size;
};

struct GatherLayouts {
  GatherLayout of[2];  // for patches, and for listed rows
};

// A stage is a tile: the planes of its box, those of dy, and the rows' bits.
struct GradLayout {
  PipelineLayout stages;
  int x_planes, x_plane_bytes;
  int dy, bits;     // in a stage
  int listed_rows;  // in a stage, a multiple of 16 that divides `kThreads`
  int slot_coords, row_coords, offsets, patches, slots, rows, size;
};

// These leave `shared` of their plans unused.
struct WideGather : GatherPlan {
  GatherLayouts layouts;
};
struct WideGrad : GradPlan {
  GradLayout layout;
};

std::optional<WideGather> PlanWideGather(const Problem& p, const Gpu& gpu, const AxisMaps& maps);
std::optional<WideGrad> PlanWideGrad(const Problem& p, const Gpu& gpu, const AxisMaps& maps);

cudaError_t LaunchWideGather(const GatherArgs& args, const GatherLayouts& layouts, const Gpu& gpu,
                             cudaStream_t stream);
cudaError_t LaunchWideGrad(const GradArgs& args, const GradLayout& layout, cudaStream_t stream);

}  // namespace rrconv::wide
