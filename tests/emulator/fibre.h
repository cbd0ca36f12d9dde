// A function with a stack of its own, which runs until it gives way.
#pragma once

#include <ucontext.h>

#include <memory>

namespace emulator {

// Switching is by the compiler's own jumps, since swapcontext makes a system call each time.
class Fibre {
 public:
  // `entry` must not return.
  __attribute__((noinline)) void resume(void (*entry)()) {
    if (__builtin_setjmp(outside_)) return;
    if (stack_) jump(inside_);
    start(entry);
  }

  __attribute__((noinline)) void give_way() {
    if (!__builtin_setjmp(inside_)) jump(outside_);
  }

 private:
  static constexpr size_t kStackBytes = 128 << 10;

  __attribute__((noinline)) static void jump(void** to) { __builtin_longjmp(to, 1); }

  __attribute__((noinline)) void start(void (*entry)()) {
    stack_.reset(new char[kStackBytes]);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stack_.get(), 0, kStackBytes};
    makecontext(&context, entry, 0);
    setcontext(&context);
  }

  void *inside_[5], *outside_[5];
  std::unique_ptr<char[]> stack_;
};

}  // namespace emulator
