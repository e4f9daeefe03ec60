"""The feed-forward half of each layer: a dense MLP, or a router with routed and shared experts."""

from __future__ import annotations

from collections import Counter

from kernelpick.core.errors import InputError, show
from kernelpick.engines.planner.config import Config
from kernelpick.engines.planner.experts import Experts, mxfp4_calls, vllm_call
from kernelpick.engines.planner.options import TOKENS
from kernelpick.engines.planner.quantization import MXFP4
from kernelpick.engines.planner.rank import Rank
from kernelpick.engines.vllm.triton_moe import fields as vllm

_EXPERTS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
# `top_k` is not among these: it is for sampling.
_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "moe_top_k", "moe_topk", "moe_k")
_WIDTH = ("intermediate_size", "ffn_hidden_size", "ffn_dim", "n_inner")
_EXPERT_WIDTH = ("moe_intermediate_size", "expert_ffn_hidden_size")
_ACTIVATION = ("hidden_activation", "hidden_act", "mlp_hidden_act", "activation_function", "activation")
_SHARED_WIDTH = (
    "shared_expert_intermediate_size", "share_expert_dim", "shared_intermediate_size",
    "moe_shared_expert_intermediate_size",
)  # fmt: skip
_SCORING = ("scoring_func", "score_function", "score_func", "moe_router_activation", "moe_router_activation_func")
_SHARED = ("mlp.shared_experts", "mlp.shared_expert", "block_sparse_moe.shared_experts", "share_expert")
_ROUTED = ("mlp.experts.0.up_proj", "block_sparse_moe.experts.0.w1")
_SCALE_GROUP = 32


def plan_feed_forward(rank: Rank, layers: int) -> None:
    config = rank.config
    experts, top_k = config.size(*_EXPERTS), config.size(*_TOP_K)
    if top_k > 1 and not experts:
        config.need(*_EXPERTS)
    sparse = _sparse_layers(config, layers) if experts > 1 else []
    if not sparse and rank.options.ep > 1:
        raise InputError(f"--ep {rank.options.ep} splits experts, and this model has none; leave it out")
    config.ignore(*_WIDTH, "intermediate_size_mlp")  # Configs keep them even where no layer is dense.
    if dense := layers - len(sparse):
        _mlp(rank, "MLP", dense, config.size("intermediate_size_mlp") or config.need(*_WIDTH), "mlp")
    if not sparse:
        return
    top_k, width = config.need(*_TOP_K), config.size(*_EXPERT_WIDTH) or config.need(*_WIDTH)
    if top_k > experts:
        raise InputError(f"each token takes {top_k} experts, of only {experts}; check {_TOP_K[0]} and {_EXPERTS[0]}")
    _router(rank, len(sparse), experts, top_k)
    _routed(rank, sparse, experts, top_k, width)
    count = config.size("n_shared_experts", "num_shared_experts", "num_shared_expert", "moe_num_shared_experts")
    if shared := config.size(*_SHARED_WIDTH) or count * width:
        _mlp(rank, "shared expert", len(sparse), shared, *_SHARED)
    if config.size(_SHARED_WIDTH[0]):
        rank.linear("shared expert's gate", len(sparse), 1, rank.hidden)


def _sparse_layers(config: Config, layers: int) -> list[int]:
    listed, types = config.sizes("moe_layers_enum", "moe_layer_list", "moe_layers"), config.words("mlp_layer_types")
    first = config.size("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
    last, dense = config.number("moe_layer_end_index"), set(config.sizes("mlp_only_layers") or ())
    if last is not None and last >= 0:
        dense.update(range(int(last) + 1, layers))
    step = config.size("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval") or 1
    frequency = config.sizes("moe_layer_freq") or [1]
    if types:
        listed = [layer for layer, kind in enumerate(types) if kind != "dense"]
    elif len(frequency) > 1:
        listed = [layer for layer, is_sparse in enumerate(frequency) if is_sparse]
    if listed is not None:
        return sorted(layer for layer in set(listed) if layer < layers)
    return [n for n in range(first, layers) if n not in dense and not (n + 1) % step and not n % (frequency[0] or 1)]


def _activation(config: Config) -> str:
    """As the ops name it, if they have it."""
    name = next(filter(None, map(config.word, _ACTIVATION)), "silu")
    if name == "situ":
        betas = config.number("activation_situ_beta"), config.number("activation_situ_linear_beta")
        return name if betas == (4, 25) else f"situ with betas {betas[0]} and {betas[1]}"
    if name == "swigluoai" or (name == "silu" and config.number("swiglu_limit")):
        return "gpt_oss"
    return "silu" if name in ("swish", "swiglu") else name


def _mlp(rank: Rank, part: str, calls: int, width: int, *modules: str) -> None:
    config, width = rank.config, rank.shard(width, f"columns of the {part}")
    activation, bias = _activation(config), bool(config.flag("mlp_bias" if "mlp_bias" in config else "use_bias"))
    up = [f"{module}.up_proj" for module in modules]
    if not activation.startswith(("silu", "situ", "gpt_oss")):
        rank.draft.assume(f"the {part} may have a gate or none, so both are planned; {show(activation)} does not tell")
        rank.linear(f"{part} up", calls, width, rank.hidden, *up, bias=bias)
    rank.linear(f"{part} gate and up", calls, 2 * width, rank.hidden, *up, bias=bias)
    rank.output(f"{part} down", calls, width, *(f"{m}.down_proj" for m in modules), bias=bias)
    if activation in ("silu", "gpt_oss"):
        # Plain SwiGLU is Step-3's with no limit, and the limit is not part of the family.
        formula = "step3" if activation == "silu" else activation
        rank.add(f"{part} activation", "clamped_swiglu", calls, width=width, dtype=rank.dtype, activation=formula)
    else:
        rank.draft.skip(f"{part} activation", f"clamped_swiglu has no formula for {show(activation)}")


def _router(rank: Rank, calls: int, experts: int, top_k: int) -> None:
    """Every rank routes among all the experts."""
    config = rank.config
    if rank.dtype != "bf16":
        rank.linear("router", calls, experts, rank.hidden)
    else:
        for rounded in (False,) if config.flag("need_fp32_gate") else (True, False):
            rank.add("router", "router_projection", calls, hidden=rank.hidden, experts=experts, round_to_bf16=rounded)
    groups, top_groups = config.size("n_group", "num_expert_group") or 1, config.size("topk_group")
    method = config.word("topk_method")
    if top_groups in (0, groups) or method == "greedy" or config.flag("use_grouped_topk") is False:
        groups = top_groups = 1
    scoring = config.word(*_SCORING)
    if scoring is None:
        is_biased = method == "noaux_tc" or config.flag("use_moe_router_bias", "use_expert_bias", "use_routing_bias")
        scoring = "sigmoid" if is_biased or (method is None and "n_group" in config) else "softmax"
        rank.draft.assume(f"the router scores by {scoring}; scoring_func would say")
    if scoring == "sigmoid":
        rank.add("top-k", "router_topk", calls, experts=experts, top_k=top_k, groups=groups, top_groups=top_groups)
    elif scoring != "softmax":
        rank.draft.skip("top-k", f"no op scores by {show(scoring)}")
    elif groups > 1 or config.flag("norm_topk_prob", "moe_renormalize", "norm_expert_weight") is False:
        rank.draft.skip("top-k", "softmax_topk has no groups, and its weights always sum to 1")
    else:
        rank.add("top-k", "softmax_topk", calls, experts=experts, top_k=top_k)


def _routed(rank: Rank, sparse: list[int], experts: int, top_k: int, width: int) -> None:
    config, draft, tp, ep = rank.config, rank.draft, rank.options.tp, rank.options.ep
    if (tp % ep and ep % tp) or ep > experts:
        raise InputError(
            f"--ep {ep} must divide --tp {tp} or be a multiple of it, and be at most the {experts} experts"
        )
    slices = max(1, tp // ep)
    if width % slices:
        raise InputError(f"an expert's {width} columns do not split over {slices} ranks; change --tp or --ep")
    model_dim = config.size("routed_expert_hidden_size", "moe_latent_size") or rank.hidden
    if model_dim != rank.hidden:
        rank.linear("projection to the experts", len(sparse), model_dim, rank.hidden)
        rank.linear("projection from the experts", len(sparse), rank.hidden, model_dim)
    usual, limits = _activation(config), dict(enumerate(config.numbers("swiglu_limits") or ()))
    if usual == "gpt_oss":
        draft.assume("swiglu_limit stands for gpt-oss's activation, whatever hidden_act says")
    methods = rank.quantization.by_layer(*_ROUTED)
    kinds = Counter(("step3" if usual == "silu" and limits.get(n, 0) > 0 else usual, methods[n]) for n in sparse)
    # Where the experts do not divide evenly, the first ranks hold one more.
    for held in sorted({experts // ep, -(experts // -ep)}):
        for (activation, method), calls in kinds.items():
            _experts(rank, calls, method, Experts(model_dim, width // slices, held, top_k, activation, rank.dtype, ep))


def _experts(rank: Rank, calls: int, method: str | None, experts: Experts) -> None:
    notes = []
    try:
        if rank.options.engine == "vllm":
            plain = method is None or rank.options.dequantized
            planned = [vllm_call(experts, None if plain else method, rank.quantization.block)]
            notes.append(f"vLLM is installed where you tune. Without it, `tune` does not know {vllm.NAME}")
        else:
            if method != MXFP4:
                notes.append(
                    f"the experts will be converted from {method or rank.dtype} to MXFP4, which is all that "
                    "moe_stage1 and moe_stage2 take. --engine vllm plans bf16 and block FP8 as they are"
                )
            if (padded := -(experts.inter_dim // -_SCALE_GROUP) * _SCALE_GROUP) != experts.inter_dim:
                notes.append(
                    f"a rank's {experts.inter_dim} columns of an expert are padded to {padded}, for the scales"
                )
            planned = mxfp4_calls(experts._replace(inter_dim=padded))
        for call in planned:
            rank.draft.key(call)
    except InputError as error:
        rank.draft.skip("the experts", str(error))
        return
    for call in planned:
        rank.draft.add(call, rank.options.sizes(vllm.TOKENS if call.op == vllm.NAME else TOKENS), calls)
    for note in notes:
        rank.draft.assume(note)
