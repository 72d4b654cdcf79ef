"""The torch.compile backend with AOTAutograd's partitioner but without Inductor, which takes seconds a graph."""

import copy

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch.partitioners import min_cut_rematerialization_partition

import mmvto_fast as mf
from mmvto_fast.patching.compiler.backend import backend


def without_inductor(module, inputs, mode, options):
    return aot_autograd(fw_compiler=boxed_nop, partition_fn=min_cut_rematerialization_partition)(module, inputs)


def quick_backend(module, inputs, **settings):
    return backend(module, inputs, **settings, compiler=without_inductor)


def compiled_copy(model, **settings):
    torch.compiler.reset()
    model = copy.deepcopy(model)
    model.compile(**{"backend": quick_backend, "fullgraph": True} | settings)
    return model


def fused_ops(model, *inputs):
    return sorted(what for what, outcome, _ in mf.explain(model, *inputs).findings if outcome.startswith("fused"))
