// mmvto_fast._C. It links no libtorch, so one build serves every torch version, and it imports without a driver.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "attention/arguments.h"
#include "attention/cpu_arguments.h"
#include "attention/cuda.h"
#include "conv/arguments.h"
#include "conv/cpu.h"
#include "conv/cuda.h"
#include "instruction_set.h"
#include "norm/arguments.h"
#include "norm/cpu.h"
#include "norm/cuda.h"
#include "quantize/cpu.h"
#include "tokens/arguments.h"

namespace py = pybind11;
namespace attention = mmvto::attention;
using namespace mmvto::norm;

PYBIND11_MODULE(_C, module) {
  const py::call_guard<py::gil_scoped_release> without_gil;

  module.def("instruction_sets", mmvto::instruction_sets);
  module.def("use_instruction_set", mmvto::use_instruction_set);
  module.def(
      "norm_forward_cpu", [](const ForwardArgument& p, int threads) { cpu::forward(make_forward(p), threads); },
      without_gil);
  module.def(
      "norm_backward_cpu", [](const BackwardArgument& p, int threads) { cpu::backward(make_backward(p), threads); },
      without_gil);
  module.def("norm_add_cpu", [](const AddArgument& p, int threads) { cpu::add(make_add(p), threads); }, without_gil);

  module.def("adaln_forward_cpu", mmvto::tokens::adaln_forward_cpu, without_gil);
  module.def("adaln_backward_cpu", mmvto::tokens::adaln_backward_cpu, without_gil);
  module.def("gelu_cpu", mmvto::tokens::gelu_cpu, without_gil);
  module.def("head_norm_forward_cpu", mmvto::tokens::head_norm_forward_cpu, without_gil);
  module.def("head_norm_backward_cpu", mmvto::tokens::head_norm_backward_cpu, without_gil);

  module.attr("QUANTIZE_RUN_PIXELS") = mmvto::quantize::kRunPixels;
  module.def("encode_cpu", mmvto::quantize::encode_cpu, without_gil);
  module.def("decode_cpu", mmvto::quantize::decode_cpu, without_gil);
  module.def("column_extremes_cpu", mmvto::quantize::column_extremes_cpu, without_gil);
  module.def("row_grids_cpu", mmvto::quantize::row_grids_cpu, without_gil);

  // Each conv call takes a function that allocates its workspace: from a count of floats to an address.
  namespace conv = mmvto::conv;
  module.def(
      "conv_cpu",
      [](const conv::ConvolutionArgument& p, const conv::RoundingArgument& rounding, int threads,
         const conv::Allocate& allocate) {
        conv::convolve(conv::with_rounding(conv::make_convolution(p), rounding), threads, allocate);
      },
      without_gil);
  module.def(
      "conv_weight_gradient_cpu",
      [](const conv::WeightGradientArgument& p, const conv::RoundingArgument& rounding, int threads,
         const conv::Allocate& allocate) {
        conv::weight_gradient(conv::with_rounding(conv::make_weight_gradient(p), rounding), threads, allocate);
      },
      without_gil);
  module.def(
      "matmul_peak_flops", [](int dtype, int threads) { return conv::peak_flops(mmvto::DType(dtype), threads); },
      without_gil);

  namespace dense = attention::cpu;
  module.def("attention_partition_cpu", [](const dense::ShapeArgument& shape, int dtype, bool backward, int threads) {
    const dense::Partition cut = dense::partition(dense::make_shape(shape), mmvto::DType(dtype), backward, threads);
    return std::tuple(cut.threads, cut.parts, cut.workspace_floats);
  });
  module.def(
      "attention_forward_cpu",
      [](const dense::ProblemArgument& p, int threads, Address workspace) {
        dense::forward(dense::make_problem(p), threads, reinterpret_cast<float*>(workspace));
      },
      without_gil);
  module.def(
      "attention_backward_cpu",
      [](const dense::ProblemArgument& p, const std::array<dense::ViewArgument, 4>& grads, int threads,
         Address workspace) {
        dense::backward(dense::make_backward(p, grads), threads, reinterpret_cast<float*>(workspace));
      },
      without_gil);

#ifdef MMVTO_CUDA
  module.attr("CUDA_ARCHITECTURES") = mmvto::gpu::architectures();
  module.def("norm_workspace_bytes",
             [](const ShapeArgument& shape, int device) { return cuda::workspace_bytes(make_shape(shape), device); });
  module.def(
      "norm_forward_cuda",
      [](const ForwardArgument& p, Address workspace, int device, uintptr_t stream) {
        cuda::forward(make_forward(p), pointer(workspace), {device, stream});
      },
      without_gil);
  module.def(
      "norm_backward_cuda",
      [](const BackwardArgument& p, Address workspace, int device, uintptr_t stream) {
        cuda::backward(make_backward(p), pointer(workspace), {device, stream});
      },
      without_gil);

  module.attr("ATTENTION_HOST_SELECTION_ENTRIES") = attention::Selection::kHostEntries;
  module.attr("ATTENTION_MOST_TOKEN_STRIDE") = attention::View::kMostTokenStride;
  module.attr("ATTENTION_SHARED_BYTES") = attention::cuda::shared_bytes();
  module.def("attention_workspace_floats", [](const attention::ShapeArgument& shape, bool deterministic) {
    return attention::cuda::workspace_floats(attention::make_shape(shape), deterministic);
  });
  module.def(
      "attention_forward_cuda",
      [](const attention::ForwardArgument& p, int device, uintptr_t stream) {
        attention::cuda::forward(attention::make_forward(p), {device, stream});
      },
      without_gil);
  module.def(
      "attention_backward_cuda",
      [](const attention::BackwardArgument& p, int device, uintptr_t stream) {
        attention::cuda::backward(attention::make_backward(p), {device, stream});
      },
      without_gil);
#else
  module.attr("CUDA_ARCHITECTURES") = py::list();
#endif

#ifdef MMVTO_HOPPER
  module.def(
      "conv_cuda",
      [](const conv::ConvolutionArgument& p, int device, uintptr_t stream, const conv::Allocate& allocate) {
        conv::cuda::convolve(conv::make_convolution(p), {device, stream}, allocate);
      },
      without_gil);
  module.def(
      "conv_weight_gradient_cuda",
      [](const conv::WeightGradientArgument& p, int device, uintptr_t stream, const conv::Allocate& allocate) {
        conv::cuda::weight_gradient(conv::make_weight_gradient(p), {device, stream}, allocate);
      },
      without_gil);
#endif
}
