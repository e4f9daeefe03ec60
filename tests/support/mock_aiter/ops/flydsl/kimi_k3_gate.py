import torch


def kimi_k3_b1_gate_projection(hidden_states, router_weight, *, out=None):
    assert (hidden_states.shape, router_weight.shape) == ((1, 7168), (896, 7168))
    assert hidden_states.is_contiguous() and router_weight.is_contiguous() and out.dtype == torch.float32
    return out.copy_((hidden_states.float() @ router_weight.float().T).bfloat16())
