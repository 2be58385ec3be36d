// The wide family: the gemm family's product for wide groups, on Hopper. It shares
// that family's terms, tilings and label masks.
//
// Its kernels are persistent, with one block on each multiprocessor, and warp-specialised:
//
//   producer warpgroup             pipeline of buffers            2 consumer warpgroups
//   finds tiles, starts copies --> [ full | full | empty ] -->    wgmma, 128 columns at a time
//
// So a tile's set-up and loads run beside the products of earlier ones. Channels lie in *planes* of
// 128 bytes: swizzled slots, from a multiple of 1024.
#pragma once

#include "cuda/grouped/gemm/gather_plan.h"
#include "cuda/grouped/gemm/grad_plan.h"

namespace rrconv::wide {

using namespace gemm;

constexpr int kColumns = 128, kPlaneVectors = 8, kPlaneAlignment = 1024;
constexpr int kConsumers = 2, kSharedBytes = 227 << 10;

constexpr GatherShape kGatherShape = {1, kColumns / 8};
constexpr GradShape kGradShape = {6, kColumns / 8};

// The weights of one tap and one plane.
constexpr int kWeightTileBytes = kPlaneVectors * kColumns * kVectorBytes;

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
  int patches, slots, size;
};

// A stage is a tile: the planes of its box, the two planes of dy, and the rows' bits.
struct GradLayout {
  PipelineLayout stages;
  int x_planes, x_plane_bytes;
  int dy, bits;  // in a stage
  int slot_coords, row_coords, offsets, patches, slots, rows, size;
};

// `shared` of the plan is unused. `cycles` is an estimate of the time on an H100.
template <typename Plan, typename Layout>
struct PlanWithLayout {
  Plan plan;
  Layout layout;
  double cycles;
};
using WideGather = PlanWithLayout<GatherPlan, GatherLayout>;
using WideGrad = PlanWithLayout<GradPlan, GradLayout>;

std::optional<WideGather> PlanWideGather(const Problem& p, const Gpu& gpu, const AxisMaps& maps);
std::optional<WideGrad> PlanWideGrad(const Problem& p, const Gpu& gpu, const AxisMaps& maps);

cudaError_t LaunchWideGather(const GatherArgs& args, const GatherLayout& layout, const Gpu& gpu,
                             cudaStream_t stream);
cudaError_t LaunchWideGrad(const GradArgs& args, const GradLayout& layout, cudaStream_t stream);

}  // namespace rrconv::wide
