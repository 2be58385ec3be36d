#include "cuda/repair/ledger.cuh"
#include "cuda/repair/repair.h"

namespace rrconv::repair {

__device__ Ledger ledger;

cudaError_t FindReports(unsigned long long*& reports) {
  static_assert(offsetof(Ledger, reports) == 0);
  return cudaGetSymbolAddress(reinterpret_cast<void**>(&reports), ledger);
}

}  // namespace rrconv::repair
