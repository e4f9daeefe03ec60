"""What models and checkpoints call the modules in a layer. The planner uses the first name of each."""

from __future__ import annotations

import itertools
import re

OUTSIDE = -1
OTHER_TOWER = re.compile(r"vis(ual|ion)|audio|mtp|multi_modal|mm_projector|embed_tokens_extend")
ATTENTION = ("self_attn", "attn", "attention", "self_attention", "attn.attention", "mixer", "self_attn.0")
MLP = ("mlp", "feed_forward", "block_sparse_moe", "ffn", "mlp_block", "mixer", "mlps.0", "")
SHARED = ("shared_experts", "shared_expert", "shared_mlp")
QUERY = ("q_proj", "q_gate_proj", "wq")
QKV = ("qkv_proj", "query_key_value", "c_attn", "Wqkv")
OUTPUT = ("o_proj", "out_proj", "dense", "c_proj", "wo")
GATE = ("gate_proj", "w1")
UP = ("up_proj", "w3", "gate_up_proj", "fc1", "c_fc", "fc_in", "dense_h_to_4h", "input_linear")
DOWN = ("down_proj", "w2", "fc2", "c_proj", "fc_out", "dense_4h_to_h", "output_linear")
_SAME = {
    names[0]: names
    for names in (
        ATTENTION, MLP, SHARED, QUERY, QKV, OUTPUT, GATE, UP, DOWN, ("k_proj", "wk"), ("v_proj", "wv"),
        ("experts", "experts.0"), ("mamba", "mixer", "conv"),
        ("gate", "router", "router.gate", "router.proj", "router.layer"),
    )
}  # fmt: skip
_NUMBER = re.compile(r"(?<=\.)[0-9]+(?=\.|$)")
_IN_LAYER = re.compile(r".*?\.([0-9]{1,9})\.(.*)")


def spellings(*modules: str) -> list[str]:
    choices = ([_SAME.get(word, (word,)) for word in module.split(".")] for module in modules)
    return sorted({".".join(filter(None, words)) for some in choices for words in itertools.product(*some)})


def unnumbered(path: str) -> str:
    return _NUMBER.sub("0", path)


def place(path: str) -> tuple[int, str]:
    """A module's layer, and its path in there. All of a layer's experts have the number 0."""
    if found := _IN_LAYER.fullmatch(f".{path}"):
        return int(found[1]), unnumbered(found[2])
    return OUTSIDE, path.rpartition(".")[2]
