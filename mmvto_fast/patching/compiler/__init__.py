"""`torch.compile(model, backend="mmvto_fast")`: puts our ops into the traced graph, and hands it to Inductor.

`graph` reads what was traced, `formulas` works out what each value after a norm is, whatever its spelling, `maps` and
`tokens` replace what they find with calls of `fused`, and `backend` is the entry point.
"""
