#include "fibers.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <deque>

// Null unless that sanitizer is linked in.
extern "C" {
[[gnu::weak]] void __sanitizer_start_switch_fiber(void** fake_stack, const void* bottom, size_t bytes);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void* fake_stack, const void** old_bottom, size_t* old_bytes);
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
[[gnu::weak]] void __tsan_acquire(void* clock);
[[gnu::weak]] void __tsan_release(void* clock);
}

namespace emulator {

struct Fiber {
  int index = -1;
  Fiber* next = nullptr;  // among those that are ready, or that wait at one barrier
  void* registers[5];
  const void* stack = nullptr;
  size_t stack_bytes = 0;
  void *asan_fake_stack = nullptr, *tsan_fiber = nullptr;
  ucontext_t* start = nullptr;  // until it has first run
};

namespace {

constexpr size_t kStackBytes = 256 * 1024;
constexpr unsigned kTsanNoSync = 1;

Fiber host, *previous, *running = &host, *ready;
const std::function<void(int)>* current_job;
int unfinished;
char start_clock, end_clock;

void acquire(void* clock) { __tsan_acquire ? __tsan_acquire(clock) : void(); }
void release(void* clock) { __tsan_release ? __tsan_release(clock) : void(); }

// swapcontext would make a system call at every switch.
[[gnu::noinline]] void enter(Fiber& fiber) {
  if (!fiber.start) __builtin_longjmp(fiber.registers, 1);
  ucontext_t* const start = fiber.start;
  fiber.start = nullptr;
  setcontext(start);
}

void resumed() {
  if (__sanitizer_finish_switch_fiber) {
    __sanitizer_finish_switch_fiber(running->asan_fake_stack, &previous->stack, &previous->stack_bytes);
  }
  if (running != &host) on_resume(running->index);
}

// To the fiber that became ready last, so that one warp runs as far ahead of the others as its barriers allow.
[[gnu::noinline]] void yield() {
  previous = running;
  running = ready ? ready : &host;
  ready = running->next;
  if (__sanitizer_start_switch_fiber) {
    __sanitizer_start_switch_fiber(&previous->asan_fake_stack, running->stack, running->stack_bytes);
  }
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(running->tsan_fiber, kTsanNoSync);
  if (__builtin_setjmp(previous->registers) == 0) enter(*running);
  resumed();
}

void serve_jobs() {
  for (resumed();; yield()) {
    acquire(&start_clock);
    (*current_job)(running->index);
    release(&end_clock);
    --unfinished;
  }
}

void create(Fiber& fiber, int index) {
  void* const stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  fiber.index = index, fiber.stack = stack, fiber.stack_bytes = kStackBytes;
  fiber.start = new ucontext_t;
  getcontext(fiber.start);
  fiber.start->uc_stack = {stack, 0, kStackBytes};
  makecontext(fiber.start, serve_jobs, 0);
  if (__tsan_create_fiber) host.tsan_fiber = __tsan_get_current_fiber(), fiber.tsan_fiber = __tsan_create_fiber(0);
}

}  // namespace

void run_fibers(int count, const std::function<void(int)>& job) {
  static std::deque<Fiber> fibers;  // kept between runs, because creating one is slow under a sanitizer
  for (int index = int(fibers.size()); index < count; ++index) create(fibers.emplace_back(), index);
  for (int index = count - 1; index >= 0; --index) fibers[index].next = ready, ready = &fibers[index];
  current_job = &job, unfinished = count;
  release(&start_clock);
  yield();
  if (unfinished > 0) fail("deadlock: some threads wait at a barrier that the others never reach");
  acquire(&end_clock);
}

void Sleepers::sleep() {
  (first_ ? last_->next : first_) = running;
  last_ = running;
  yield();
}

void Sleepers::wake() {
  if (first_) last_->next = ready, ready = first_;
  first_ = nullptr;
}

void Barrier::meet() {
  if (++arrived_ < count_) return waiting_.sleep();
  waiting_.wake();
  arrived_ = 0, ++rounds_;
}

void Barrier::wait() {
  void* const clock = &clocks_[rounds_ % 2];
  release(clock);
  meet();
  acquire(clock);
}

void fail(const char* why) {
  fprintf(stderr, "emulator: %s\n", why);
  abort();
}

}  // namespace emulator
