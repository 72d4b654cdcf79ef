// The CUDA conv functions of csrc/module.cpp, for the emulator. They are numbered as FUNCTIONS in emulated_conv.py.
#include <cmath>

#include "conv/arguments.h"
#include "conv/cuda.h"
#include "server.h"

using namespace mmvto::conv;

template <class Argument, class Problem>
int64_t run(emulator::Call& call, Problem (*make)(const Argument&),
            void (*pass)(const Problem&, const mmvto::gpu::Queue&, const Allocate&)) {
  const auto [problem, device, stream] = call.read<std::tuple<Argument, int, int64_t>>();
  std::vector<float> workspace;
  pass(make(problem), {device, uintptr_t(stream)}, [&](int64_t floats) {
    workspace.assign(floats, NAN);
    return reinterpret_cast<uintptr_t>(workspace.data());
  });
  return 0;
}

int main() {
  emulator::serve([](int function, emulator::Call& call) {
    return function == 0 ? run(call, make_convolution, cuda::convolve)
                         : run(call, make_weight_gradient, cuda::weight_gradient);
  });
}
