// Threads that the emulator schedules itself, on one host thread. A warp's lanes meet at every tensor-core instruction,
// and a switch between these costs a hundredth of one between the system's threads.
//
// Each is a thread of its own to TSan, and a switch orders nothing. Only `Barrier::wait` and `run_fibers` do.
#pragma once

#include <functional>

namespace emulator {

struct Fiber;

// Runs `job(index)` on `count` fibers, each until it has to wait. Aborts if all that have not returned are waiting.
void run_fibers(int count, const std::function<void(int)>& job);

// Must be set before `run_fibers`, and is told the index of each fiber that gets to run.
inline void (*on_resume)(int index);

// Fibers that sleep until a condition of the caller's may have changed. It orders no memory accesses.
class Sleepers {
 public:
  void sleep();
  void wake();

 private:
  Fiber *first_ = nullptr, *last_ = nullptr;
};

class Barrier {
 public:
  explicit Barrier(int count) : count_(count) {}

  // What each fiber did before it happens before what any does after it.
  void wait();

  // Orders no memory accesses.
  void meet();
  bool lacks_only_one() const { return arrived_ == count_ - 1; }

 private:
  int count_, arrived_ = 0;
  Sleepers waiting_;
  unsigned rounds_ = 0;
  char clocks_[2];  // used in turn, or a fiber that is already at the next round would order this one's late leavers
};

[[noreturn]] void fail(const char* why);

}  // namespace emulator
