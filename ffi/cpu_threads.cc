#include "ffi/cpu_threads.h"

#include <atomic>
#include <chrono>
#include <memory>
#include <thread>

namespace rrconv::cpu {
namespace {

namespace ffi = xla::ffi;

// Threads claim tasks one by one, and any one of them can finish the job alone.
class Execution {
 public:
  Execution(std::vector<Stage> stages, ffi::Promise done)
      : stages_(std::move(stages)), progress_(stages_.size()), done_(std::move(done)) {}

  // A thread that arrives after the job has ended claims nothing, and so touches no buffer.
  void Work() {
    for (size_t i = 0; i < stages_.size(); ++i) {
      const Stage& stage = stages_[i];
      const bool last = i + 1 == stages_.size();
      for (int64_t task; (task = progress_[i].claimed++) < stage.tasks;) {
        stage.run(task);
        if (++progress_[i].finished == stage.tasks && last) done_.SetAvailable();
      }
      if (last || !EndsSoon(i)) return;
    }
  }

 private:
  struct Progress {
    std::atomic<int64_t> claimed{0}, finished{0};
  };

  // The pool's handle dies with the handler's call, so a thread that leaves cannot be called back.
  // It therefore stays for a moment while other threads run the stage's last tasks.
  bool EndsSoon(size_t stage) const {
    using Clock = std::chrono::steady_clock;
    const auto deadline = Clock::now() + std::chrono::milliseconds(2);
    while (progress_[stage].finished < stages_[stage].tasks) {
      if (Clock::now() > deadline) return false;
      std::this_thread::yield();
    }
    return true;
  }

  const std::vector<Stage> stages_;
  std::vector<Progress> progress_;
  ffi::Promise done_;
};

}  // namespace

void RunOnPool(Job job, ffi::ThreadPool pool, ffi::Promise done) {
  const auto execution = std::make_shared<Execution>(std::move(job.stages), std::move(done));
  const int64_t threads = std::min(pool.num_threads(), job.useful_threads);
  for (int64_t i = 1; i < threads; ++i) pool.Schedule([execution] { execution->Work(); });
  execution->Work();
}

}  // namespace rrconv::cpu
