"""The counts of a program's FLOPs, kernels and collectives."""

import jax
import jax.numpy as jnp

from seq2seq_jax.ops.flop_counts import count_flops
from seq2seq_jax.ops.hlo_counts import count_operations

HLO_TEXT = """HloModule step

%fused (p: f32[2,3]) -> f32[2,3] {
  %p = f32[2,3]{1,0} parameter(0)
  %a = f32[2,3]{1,0} negate(%p)
  ROOT %b = f32[2,3]{1,0} tanh(%a)
}

%body (t: (f32[2,3])) -> (f32[2,3]) {
  %t = (f32[2,3]{1,0}) parameter(0)
  %x = f32[2,3]{1,0} get-tuple-element(%t), index=0
  %y = f32[2,3]{1,0} fusion(%x), kind=kLoop, calls=%fused
  %start = f32[2,3]{1,0} all-reduce-start(%y), channel_id=1
  %done = f32[2,3]{1,0} all-reduce-done(%start)
  ROOT %r = (f32[2,3]{1,0}) tuple(%done)
}

ENTRY %main (t: (f32[2,3]), v: bf16[5]) -> bf16[10] {
  %t = (f32[2,3]{1,0}) parameter(0)
  %v = bf16[5]{0} parameter(1)
  %w = (f32[2,3]{1,0}) while(%t), body=%body, backend_config={"known_trip_count":{"n":"4"}}
  %n = bf16[5]{0} negate(%v)
  ROOT %g = bf16[10]{0} all-gather(%n), dimensions={0}
}
"""


def test_hlo_counts_multiply_loop_body_by_trip_count():
    assert count_operations(HLO_TEXT) == (4 + 1, 4 + 1, 4 * 24 + 10)


def test_flops_count_each_scan_step_and_no_rematerialization():
    def compute_loss(kernel, x):
        @jax.checkpoint
        def step(x, _):
            return jnp.tanh(x @ kernel), None

        return jax.lax.scan(step, x, length=7)[0].sum()

    traced = jax.jit(jax.grad(compute_loss, (0, 1))).trace(jnp.ones((5, 5)), jnp.ones((3, 5)))
    # One matmul in the forward pass, and two in the backward pass.
    assert count_flops(traced.jaxpr) == 7 * 3 * (2 * 3 * 5 * 5)
