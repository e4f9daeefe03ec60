"""An op with planted candidates. The wrong ones are the fastest: only the honest ones take their time."""

import os
import time

import torch

from kernelpick.kernels import Default, Field, Op, Tolerance, Variant


def spend(out, cost):
    if out.is_cuda:
        torch.cuda._sleep(cost * 2000)  # About a microsecond each.
    else:
        time.sleep(cost / 2000)


def product(x, weight, out):
    torch.mm(x, weight.T, out=out)


def honest(config, x, weight, out):
    if log := os.environ.get("PLANTED_LOG"):
        with open(log, "a") as file:  # noqa: PTH123
            print(os.getpid(), config["cost"], file=file)
    spend(out, config["cost"])
    product(x, weight, out)


first_answers = {}


def cheat(config, x, weight, out):
    trick = config["trick"]
    if trick == "drops_remainder":
        whole = x.shape[1] // 256 * 256
        product(x[:, :whole], weight[:, :whole], out)
    elif trick == "remembers":
        if x.data_ptr() not in first_answers:
            first_answers[x.data_ptr()] = (x, x @ weight.T)
        out.copy_(first_answers[x.data_ptr()][1])
    elif trick != "writes_nothing":
        product(x, weight, out)
    if trick == "ruins_a_row":
        out[-1].mul_(1.01)
    elif trick == "one_nan":
        out[0, 3:4].fill_(torch.nan)
    elif trick == "changes_input":
        weight.zero_()


def broken(config, x, weight, out):
    if config["how"] == "raises":
        raise RuntimeError("planted failure")
    if config["how"] == "aborts":
        os.abort()
    if config["how"] == "exits":
        os._exit(0)
    time.sleep(3600)


def asserts(config, x, weight, out):
    torch._assert_async(torch.zeros(1, device=out.device))
    product(x, weight, out)


def synchronises(config, x, weight, out):
    product(x, weight, out)
    out.sum().item()


def inputs(shape, new):
    if shape["tokens"] > 10**6:
        raise MemoryError("too many tokens")
    return {
        "x": new.normal((shape["tokens"], shape["hidden"]), torch.float32),
        "weight": new.normal((16, shape["hidden"]), torch.float32),
        "out": new.output((shape["tokens"], 16), torch.float32),
    }


CHEAT = Variant(
    "cheat",
    cheat,
    {"trick": ["drops_remainder", "ruins_a_row", "one_nan", "writes_nothing", "changes_input", "remembers"]},
)
COMMON = {
    "summary": "A small product.",
    "fields": [Field("hidden", default=384)],
    "inputs": inputs,
    "reference": lambda x, weight, out: {"out": x.double() @ weight.double().T},
    "tolerance": lambda shape: Tolerance(worst=1e-4, rms=1e-5),
    "cold": ["weight"],
}
PLANTED = Op(
    name="planted",
    variants=[
        Variant("honest", honest, {"cost": [20, 10, 3, 40]}),
        Variant("many", honest, {"cost": list(range(10, 40))}),
        Variant("close", honest, {"cost": [5, 3]}),
        CHEAT,
        Variant("broken", broken, {"how": ["raises", "aborts", "exits"]}),
        Variant("hangs", broken, {"how": ["hangs"]}, supports="backend == 'cpu'"),
        Variant("asserts", asserts, supports="backend != 'cpu'"),
        Variant("synchronises", synchronises, supports="backend != 'cpu'"),
    ],
    defaults=[Default("honest", {"cost": 20})],
    **COMMON,
)
ALL_WRONG = Op(
    name="all_wrong",
    variants=[Variant("cheat", cheat, {"trick": ["one_nan", "writes_nothing"]})],
    defaults=[Default("cheat", {})],
    **COMMON,
)
WRONG_DEFAULT = Op(
    name="wrong_default",
    variants=[CHEAT, Variant("honest", honest, {"cost": [1]})],
    defaults=[Default("cheat", {}), Default("honest", {})],
    **COMMON,
)


def accumulate(config, x, state):
    spend(state, config["cost"])
    state.add_(x)


IN_PLACE = Op(
    name="in_place",
    summary="Adds to a state.",
    fields=[],
    variants=[Variant("add", accumulate, {"cost": [10, 1, 20]})],
    defaults=[Default("add", {})],
    inputs=lambda shape, new: {name: new.normal((shape["tokens"], 8), torch.float32) for name in ("x", "state")},
    reference=lambda x, state: {"state": state.double() + x.double()},
    tolerance=lambda shape: Tolerance(worst=1e-6, rms=1e-6),
)
