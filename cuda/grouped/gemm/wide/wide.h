// The wide family: the gemm family's product for wide groups, on Hopper. It shares
// that family's terms, tilings and label masks.
//
// Its kernels are persistent, with one block on each multiprocessor, and warp-specialised:
//
//   producer warpgroup             pipeline of buffers            2 consumer warpgroups
//   finds tiles, starts copies --> [ full | full | empty ] -->    wgmma, 64 or 128 columns
//
// So a tile's set-up and loads run beside the products of earlier ones. Channels lie in *planes* of
// 128 bytes: swizzled slots, from a multiple of 1024. boxes.h says how they get there.
//
// With 128 columns the tensor pipe limits the products, at about 88% of its rate, and with 64
// shared memory does. A tile's boxes and weights then take nearly all that the L2 cache can
// deliver, so smaller tiles would not fill a last wave any faster.
//
// Between two items no products run. That is most of what short sums lose: for 128 columns, about a
// microsecond of instructions and another of waiting for the stores, which leave a multiprocessor
// at under 32 bytes a cycle. A delay between the two consumers does not hide it, and the producers
// take nearly as long to find a tile.
#pragma once

#include "cuda/grouped/gemm/gather_plan.h"
#include "cuda/grouped/gemm/grad_plan.h"
#include "cuda/grouped/gemm/wide/boxes.h"

namespace rrconv::wide {

constexpr int kConsumers = 2, kSharedBytes = 227 << 10;

constexpr int kColumnCounts[] = {128, 64};
constexpr int kSplitColumns = 128;  // only such items are ever split
RR_HOST_DEVICE constexpr GatherShape GatherShapeOf(int columns) { return {1, columns / 8, true}; }
// A kernel gradient's block sums 384, 256 or 640 of (taps x input channels).
constexpr GradShape kWideGradShapes[] = {{6, 16}, {4, 16}, {10, 8}};

// In TF32 a kernel gradient has 64 columns, which leave its producers the registers for this many
// rows.
constexpr int kMostTf32Rows = 64;

// Of the weights of one tap and one plane.
RR_HOST_DEVICE constexpr int WeightTileBytes(int columns) {
  return kPlaneVectors * columns * kVectorBytes;
}

// A step multiplies two vectors. Where the channels end in the first half of a plane, the other
// half is left out.
constexpr int kPlaneSteps = kPlaneVectors / 2;
RR_HOST_DEVICE int StepsOfPart(const GatherPlan& plan, int part) {
  const bool is_half = plan.src.supergroup_bytes - part * kSlotBytes <= kSlotBytes / 2;
  return is_half ? kPlaneSteps / 2 : kPlaneSteps;
}

// Offsets in shared memory. Each buffer has two barriers, one for being full and one for being
// empty.
struct PipelineLayout {
  int barriers, first, bytes, count;
};
constexpr int kMaxBuffers = 8, kBarrierBytes = 8;

// A stage is a plane of one run's boxes, and has a tile of weights for each of its taps.
struct GatherLayout {
  PipelineLayout boxes, weights;
  int rows, header;  // in a box's buffer: a RowEntry for each row, and a StageHeader
  int offsets, sources, share, cleared, size;
};
constexpr int kStageHeaderBytes = 32, kShareBytes = 32;

struct GatherLayouts {
  GatherLayout of[2];  // for patches, and for listed rows
};

// A stage is a tile: planes with the boxes of all runs, the planes of dy, and the rows' bits.
struct GradLayout {
  PipelineLayout stages;
  int x_planes, x_plane_bytes;
  int dy, bits;     // in a stage
  int listed_rows;  // in a stage, a multiple of 16 that divides `kThreads`
  int landings;     // a barrier for each buffer
  int row_coords, offsets, sources, pixels, size;
};

// These leave `shared` of their plans unused.
struct WideGather : GatherPlan {
  Boxes boxes;
  GatherLayouts layouts;
  int blocks;
};
struct WideGrad : GradPlan {
  Boxes boxes;
  GradLayout layout;
};

std::optional<WideGather> PlanWideGather(const Problem& p, const Gpu& gpu, const AxisMaps& maps);
std::optional<WideGrad> PlanWideGrad(const Problem& p, const Gpu& gpu, const AxisMaps& maps);

cudaError_t LaunchWideGather(const GatherArgs& args, const WideGather& plan, cudaStream_t stream);
cudaError_t LaunchWideGrad(const GradArgs& args, const WideGrad& plan, cudaStream_t stream);

}  // namespace rrconv::wide
