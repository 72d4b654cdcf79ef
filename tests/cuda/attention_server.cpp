// What csrc/module.cpp has of attention, for the emulator. It is numbered as in emulated_attention.py.
#include "attention/arguments.h"
#include "attention/cuda.h"
#include "server.h"

using namespace mmvto::attention;

template <class Argument, class Problem>
int64_t run(emulator::Call& call, Problem (*make)(const Argument&),
            void (*pass)(const Problem&, const mmvto::gpu::Queue&)) {
  const auto [problem, device, stream] = call.read<std::tuple<Argument, int, int64_t>>();
  pass(make(problem), {device, uintptr_t(stream)});
  return 0;
}

int main() {
  emulator::serve([](int function, emulator::Call& call) -> int64_t {
    if (function == 0) return run(call, make_forward, cuda::forward);
    if (function == 1) return run(call, make_backward, cuda::backward);
    if (function == 3) return Selection::kHostEntries;
    if (function == 4) return View::kMostTokenStride;
    const auto [shape, deterministic] = call.read<std::tuple<ShapeArgument, bool>>();
    return cuda::workspace_floats(make_shape(shape), deterministic);
  });
}
