// Runs random problems through every CPU family, without Python, so that an emulator can test
// another architecture. The one argument is their number.
#include <cstdlib>

#include "tests/native/support.h"

int main(int count, char** arguments) {
  using namespace rrconv::testing;
  for (int seed = 0; seed < (count > 1 ? std::atoi(arguments[1]) : 1000); ++seed) {
    generator.seed(seed);
    CheckConvolution();
    CheckMixer();
    CheckUpdate();
    if (failures > 0) return std::printf("The seed was %d\n", seed), 1;
  }
  for (const auto& [what, times] : launches) std::printf("%s: %d right\n", what.c_str(), times);
  for (const rrconv::cpu::Family* family : rrconv::cpu::Families()) {
    const auto first = launches.lower_bound(family->name);
    if (first != launches.end() && first->first.rfind(family->name, 0) == 0) continue;
    return std::printf("%s never ran\n", family->name), 1;
  }
}
