// Copies between the images and a block's planes in shared memory.
#pragma once

#include "cuda/common/ptx/copy.cuh"
#include "cuda/depthwise/pixels/elementwise.cuh"
#include "cuda/depthwise/pixels/pixel/tile.cuh"

namespace rrconv::pixel {

// Calls f(plane, column, first row, end row) for each of this thread's tasks.
template <typename F>
__device__ __forceinline__ void ForEachTask(const Deal& deal, const Planes& planes, F f) {
#pragma unroll 1
  for (int task = threadIdx.x; task < deal.tasks; task += blockDim.x) {
    int band = task, column = deal.columns.DivMod(band);
    const int plane = deal.planes.DivMod(column);
    f(plane, column, band * deal.band_rows, Min((band + 1) * deal.band_rows, planes.height));
  }
}

// Calls f(row, rows, pixel, step) for the pieces of a column in which pixels are evenly spaced:
// before the image, in it, after it, and past all padding. The pixel is -1 where none stands.
template <typename F>
__device__ __forceinline__ void ForEachPiece(const Grid& grid, bool all_inside, bool has_copies,
                                             int column, int row, int end, F f) {
  const Problem& p = grid.plan.p;
  const Padding down = has_copies ? p.height.mode : Padding::kZeros;
  const Padding across = has_copies ? p.width.mode : Padding::kZeros;
  const Padding mode = grid.plan.folded ? across : down;
#pragma unroll 1
  for (int piece = 0; row < end; ++piece) {
    int stop = end, y = grid.y(row), x = grid.x(row, column), step = grid.PixelStep();
    if (!all_inside) {
      const int limit = piece * grid.Length() - (piece == 2 && mode != Padding::kWrap);
      if (piece < (mode == Padding::kZeros ? 2 : 3))
        stop = Min(grid.RowsBefore(column, limit), end);
      if (stop <= row) continue;
      y = piece == 3 ? -1 : Unpadded(down, y, grid.side.height);
      x = Unpadded(across, x, grid.side.width);
      if (piece != 1 && mode != Padding::kWrap) step = mode == Padding::kEdge ? 0 : -step;
    }
    f(row, stop - row, (x | y) < 0 ? -1 : int(grid.Pixel(y, x)), step);
    row = stop;
  }
}

// Copies a piece of a column, whose places start at byte `to`. Planes of V take half values too, if
// V is float.
template <typename V>
__device__ __forceinline__ void CopyPiece(const Copy& copy, ValueType type, const char* image,
                                          int pixel, int step, int rows, int to, int pitch) {
  const auto copy_async = [&](auto bytes) {
    uint32_t place = SharedAddress(to);
#pragma unroll 4
    for (; rows > 0; --rows, place += pitch, pixel += step) {
      CopyAsyncTo<bytes.value>(place, Advance(image, pixel, copy.pixel_bytes));
    }
  };
  if (copy.columns > 1) return copy_async(std::integral_constant<int, 16>{});
  if (!std::is_same_v<V, float> || copy.element_bytes != 2) {
    return copy_async(std::integral_constant<int, sizeof(V)>{});
  }
  // Rows past the last repeat it, so that no load or store needs a condition.
  constexpr int kAtOnce = 10;
#pragma unroll 1
  for (int first = 0; first < rows; first += kAtOnce) {
    uint16_t bits[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const char* address =
          Advance(image, pixel + Min(first + i, rows - 1) * step, copy.pixel_bytes);
      bits[i] = __ldg(reinterpret_cast<const uint16_t*>(address));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      *Shared<float>(to + Min(first + i, rows - 1) * pitch) = WidenHalf(type, bits[i]);
    }
  }
}

// Starts to fill planes of V. Where no pixel stands, it writes `blank`.
template <typename V>
__device__ __forceinline__ void StartCopy(const Copy& copy, const PixelTile& tile, const Grid& grid,
                                          bool has_copies, V blank = 0) {
  const char* image = static_cast<const char*>(copy.data) +
                      tile.first_channel * copy.channel_bytes +
                      copy.steps(tile.set, tile.image) * copy.image_bytes;
  const Planes& planes = grid.planes;
  const bool all_inside = grid.AllInside();
  ForEachTask(copy.deal, planes, [&](int plane, int task_column, int begin, int end) {
    const int column = task_column * copy.columns;
    const auto copy_piece = [&](int row, int rows, int pixel, int step) {
      const int to = copy.offset + (plane * planes.size + row * planes.pitch + column) * sizeof(V);
      if (pixel >= 0 && copy.data != nullptr) {
        return CopyPiece<V>(copy, grid.plan.p.type, image + plane * copy.channel_bytes, pixel, step,
                            rows, to, planes.pitch * sizeof(V));
      }
      struct alignas(16) Vector {
        V values[16 / sizeof(V)];
      } filler;
#pragma unroll
      for (V& value : filler.values) value = pixel < 0 ? blank : 0;
#pragma unroll 1
      for (V* place = Shared<V>(to); rows > 0; --rows, place += planes.pitch) {
        if (copy.columns > 1) {
          *reinterpret_cast<Vector*>(place) = filler;
        } else {
          *place = filler.values[0];
        }
      }
    };
    ForEachPiece(grid, all_inside, has_copies, column, begin, end, copy_piece);
  });
}

// Starts to copy the weights of all passes.
template <typename A>
__device__ __forceinline__ void LoadWeights(const Plan& plan, int set, int first_channel) {
  const Problem& p = plan.p;
  const int64_t first = p.steps.kernel(set, 0) * p.kernel_size();
  ForEachWeight(plan, first_channel, [&](int place, int plane, int index) {
    const int to =
        plan.weights_offset + (plane * plan.passes * plan.pass_weights + place) * sizeof(A);
    StartWeight<A>(plan, first + index, to);
  });
}

// Multiplies the halo's cotangents by their factors. Nothing comes back from an empty window, even
// if its cotangent or its quotient is NaN.
template <bool kQuotients, typename A>
__device__ __forceinline__ void ScaleHalo(const Plan& plan) {
#pragma unroll 1
  for (int i = threadIdx.x * kQuad; i < plan.channels * plan.halo.size; i += blockDim.x * kQuad) {
    A values[kQuad], factors[kQuad];
    ReadQuad(Shared<A>(0) + i, values);
    ReadQuad(Shared<A>(plan.factors.offset) + i, factors);
#pragma unroll
    for (int j = 0; j < kQuad; ++j) {
      values[j] = factors[j] == 0 ? 0 : values[j] * factors[j];
      if (kQuotients && factors[j] == 0) Shared<A>(plan.quotients.offset)[i + j] = 0;
    }
    WriteQuad(values, Shared<A>(0) + i);
  }
}

// Stores a run straight from its registers.
template <typename A>
__device__ __forceinline__ void StoreSums(const Plan& plan, const PixelTile& tile, const Seat& seat,
                                          const A (&sums)[kRun]) {
  const Grid grid = tile.grid(plan);
  const int y = grid.y(seat.row()), x = grid.x(seat.row(), seat.column());
  A* first = static_cast<A*>(plan.g.result) + grid.Pixel(y, x) +
             plan.p.dense_steps()(tile.set, tile.image) * grid.side.pixels();
#pragma unroll
  for (int i = 0; i < kRun; i += kQuad) {
    if (y < grid.side.height && x + i < grid.side.width) WriteQuad(sums + i, first + i);
  }
}

// Takes the tile's sums from shared memory through the epilogue.
template <Mode kMode, typename A, typename L>
__device__ __forceinline__ void StoreResults(const Plan& plan, const PixelTile& tile) {
  constexpr int kAtOnce = 8;
  const Grid grid = tile.grid(plan);
  ForEachTask(plan.results, plan.tile, [&](int plane, int column, int row, int end) {
    if (grid.x(0, column) >= grid.side.width) return;
    end = Min(end, grid.RowsBefore(column, grid.Length()));
    const ElementResults<A> results(plan, tile.set, tile.image, tile.first_channel + plane);
    const A* sums_in = Shared<A>(plan.results_offset) + plane * plan.tile.size + column;
#pragma unroll 1
    for (; row < end; row += kAtOnce) {
      const ThreadElements at = FindElements<kMode, L, kAtOnce>(
          plan, tile.set, tile.image, grid.Pixel(grid.y(row), grid.x(row, column)),
          grid.PixelStep(), end - row);
      // Bands are whole batches of rows, so this reads nothing outside the plane.
      A sums[kAtOnce][1], divisors[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const A* place = sums_in + (row + i) * plan.tile.pitch;
        sums[i][0] = *place;
        if constexpr (kMode == Mode::kNormalizedGather)
          divisors[i] = place[plan.channels * plan.tile.size];
      }
      results.template Finish<kMode>(at, sums, divisors);
    }
  });
}

}  // namespace rrconv::pixel
