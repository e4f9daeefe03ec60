"""A function with tunable keywords as an op, so that all the kernels that it launches are tuned and timed together."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelpick.core.errors import InputError, KernelpickError, show, unknown
from kernelpick.core.spec.checks import AGAINST_DEFAULT, AGAINST_REFERENCE
from kernelpick.core.spec.op import Default
from kernelpick.core.values import Value, Values
from kernelpick.engines.decorator.capture import Poisoning, skipping_meta_launches
from kernelpick.engines.decorator.captured import CapturedLaunch, written_by
from kernelpick.engines.decorator.shapes import fields_of, tensors_in
from kernelpick.engines.decorator.tolerances import usual_tolerance
from kernelpick.kernels import Inputs, Op, Tolerance, Variant
from kernelpick.kernels.authoring.op import Shape
from kernelpick.kernels.authoring.tensors import bits

# Among an op's arguments, the last two. No parameter can have these names.
_RESULT, _CALL = "the result", "the call"


@dataclass(frozen=True)
class _Call:
    """`names` are those of the op's other arguments. `restored` has, by buffer, the bits that are put back."""

    launch: CapturedLaunch
    names: Sequence[str]
    restored: dict[str, torch.Tensor]


@dataclass(unsafe_hash=True)
class _Live:
    """Takes that place in a program's call, since dispatch gives nothing back. To dispatch, all are the same."""

    arguments: Mapping[str, Any] = field(compare=False)
    value: Any = field(default=None, compare=False)


@dataclass(frozen=True)
class _Run:
    function: Callable[..., Any]
    names: Sequence[str]

    def once(self, config: Values, call: _Call, buffers: Mapping[str, Any]) -> Any:
        return self.function(**call.launch.on(buffers)[1], **config)

    def repeatable(self, config: Values, *arguments: Any) -> None:
        call = arguments[-1]
        buffers = dict(zip(call.names, arguments, strict=False))
        for name, before in call.restored.items():
            bits(buffers[name]).copy_(before)
        self.once(config, call, buffers)

    def __call__(self, config: Values, *arguments: Any) -> None:
        if isinstance(call := arguments[-1], _Live):
            call.value = self.function(**call.arguments, **config)
            return
        with Poisoning():
            value = self.once(config, call, dict(zip(call.names, arguments, strict=False)))
        if (result := arguments[-2]) is not None:
            if (value.shape, value.dtype) != (result.shape, result.dtype):
                raise KernelpickError(f"it gave {list(value.shape)} of {value.dtype}, unlike the default")
            result.copy_(value)


@dataclass(frozen=True)
class _Contract:
    run: _Run
    default: Values
    defaults: Mapping[str, Any]
    given_inputs: Callable[[Shape, Inputs], Mapping[str, Any]]
    given_reference: Callable[..., Any] | None
    given_tolerance: Tolerance | None

    def inputs(self, shape: Shape, new: Inputs) -> dict[str, Any]:
        with Poisoning():  # The gaps of a view are compared with the rest of its buffer.
            given = {**self.defaults, **self.given_inputs(shape, new)}
        if given.keys() != set(self.run.names):
            raise KernelpickError(f"inputs must give {', '.join(self.run.names)}; it gave {', '.join(given)}")
        launch, buffers = CapturedLaunch.of(self.run.names, (), given, lambda name, _: name)
        arguments: dict[str, Any] = dict.fromkeys(self.run.names) | buffers
        call, after = _Call(launch, list(arguments), {}), {name: own.clone() for name, own in buffers.items()}
        with skipping_meta_launches():
            value = self.run.once(self.default, call, after)
        if not isinstance(value, torch.Tensor | None):
            raise KernelpickError(f"the function must return one tensor or nothing, not a {type(value).__name__}")
        if new.device.type != "meta":
            self._find_restored(call, buffers, after)
        return arguments | {_RESULT: None if value is None else new.output(value.shape, value.dtype), _CALL: call}

    def _find_restored(self, call: _Call, before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
        """What a second call would change again. Written integers may be offsets, so they get no try."""
        written = {name: bits(own).clone() for name, own in before.items() if not bits(own).equal(bits(after[name]))}
        call.restored.update({name: own for name, own in written.items() if not before[name].is_floating_point()})
        if len(call.restored) < len(written):
            again = written_by(lambda: self.run.repeatable(self.default, *map(after.get, call.names), call), after)
            call.restored.update({name: own for name, own in written.items() if name in again})

    def reference(self, **arguments: Any) -> Mapping[str, torch.Tensor]:
        if self.given_reference:
            launch = arguments[_CALL].launch
            given = self.given_reference(**launch.on(arguments)[1])
            return launch.wanted(given, arguments) if isinstance(given, Mapping) else {_RESULT: given}
        wanted = written_by(lambda: self.run(self.default, *arguments.values()), arguments)
        if not any(tensor.double().nan_to_num().any() for tensor in wanted.values()):
            raise KernelpickError("the defaults give nothing but zeros and NaN, which can judge no other config")
        return wanted

    def tolerance(self, shape: Shape) -> Tolerance:
        if self.given_tolerance:
            return self.given_tolerance
        return usual_tolerance([own.dtype for own in tensors_in(self.given_inputs(shape, Inputs("meta")).values())])


@dataclass(frozen=True, eq=False)
class Launcher(Op):
    """Called as the function was. A call that gives a tunable keyword itself is not looked up."""

    call: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(self, args, kwargs)


def launcher(
    space: Mapping[str, Sequence[Value]],
    *,
    shape: Callable[..., Shape],
    inputs: Callable[[Shape, Inputs], Mapping[str, Any]],
    examples: Sequence[Shape],
    reference: Callable[..., Any] | None = None,
    tolerance: Tolerance | None = None,
    limits: str = "True",
    buckets: Mapping[str, Sequence[int]] | None = None,
    cold: Sequence[str] = (),
    name: str | None = None,
) -> Callable[[Callable[..., Any]], Launcher]:
    """Makes an op of a function whose first argument is a tensor, and which returns one tensor or nothing.

    Args:
        space: The values of its tunable keywords. Their defaults in the function are what runs until it is tuned.
        shape: Takes the other arguments by name, and gives `tokens` and the fields of the family.
        inputs: Takes a shape and an `Inputs`, and gives those arguments by name.
        examples: Shapes that `inputs` can make. A field that is text may take the values that are listed here.
        reference: Takes the arguments by name. Gives the wanted result, or a dict of the arguments that are written.
            Without it, configs are checked against the defaults' output, and the winners say so.
        tolerance: By default it suits the coarsest dtype among the arguments.
        limits: The rule for which shapes and configs are legal.
        buckets: For each further size that changes from call to call, the upper ends of its buckets.
        cold: The arguments that an engine reads from memory rather than from cache.
        name: The op's name. By default the function's.
    """

    def decorate(function: Callable[..., Any]) -> Launcher:
        op, parameters = name or function.__name__, inspect.signature(function).parameters
        defaults = {key: p.default for key, p in parameters.items() if p.default is not p.empty}
        names = [key for key in parameters if key not in space]
        for key, valid in (*((key, defaults) for key in space), *((key, names) for key in cold)):
            if key not in valid:
                raise InputError(
                    f"{op}: {unknown('keyword with a default' if key in space else 'argument', key, valid)}"
                )
        if isinstance(examples, Mapping) or not examples or any("tokens" not in example for example in examples):
            raise InputError(f"{op}: examples is a list of shapes, each with tokens; got {show(examples)}")
        run, default = _Run(function, names), Values({key: defaults.pop(key) for key in space})
        contract = _Contract(run, default, defaults, inputs, reference, tolerance)
        variant = AGAINST_REFERENCE if reference else AGAINST_DEFAULT
        values = {key: list(dict.fromkeys([default[key], *space[key]])) for key in space}

        def call(own: Launcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            given = defaults | dict(zip(parameters, args, strict=False)) | kwargs
            if given.keys() != set(names) or len(args) > len(names):
                return function(*args, **kwargs)
            # Dispatch keeps what is no tensor, and so would keep alive the tensors in a tuple or in `live`.
            live, plain = _Live(given), [given[key] for key in names if not isinstance(given[key], tuple)]
            try:
                own.dispatch(*plain, live, **shape(**given))
                return live.value
            finally:
                live.arguments, live.value = {}, None

        return Launcher(
            op, (inspect.getdoc(function) or f"The function {function.__name__}.").partition("\n")[0],
            fields_of(examples), [Variant(variant, run, values, limits)], [Default(variant, default)],
            contract.inputs, contract.reference, contract.tolerance, cold, examples,
            baseline="default", buckets=buckets or {}, call=call,
        )  # fmt: skip

    return decorate
