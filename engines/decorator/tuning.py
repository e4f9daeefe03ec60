"""A decorated kernel and a function that launches it, as an ordinary op."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from kernelpick.core.errors import InputError, KernelpickError, show, unknown
from kernelpick.core.spec.checks import AGAINST_DEFAULT, AGAINST_REFERENCE
from kernelpick.core.spec.op import VariantSpec
from kernelpick.core.values import Values
from kernelpick.engines.decorator.capture import find_launch, is_meta, skipping_meta_launches
from kernelpick.engines.decorator.captured import CapturedLaunch, written_by
from kernelpick.engines.decorator.definition import Args, Definition, Kwargs, layers
from kernelpick.engines.decorator.serving import TunedKernel
from kernelpick.engines.decorator.shapes import DTYPES, fields_of, free_name, is_size, parse_dtypes, plain
from kernelpick.engines.decorator.tolerances import usual_tolerance
from kernelpick.kernels import Inputs, Op, Tolerance, Variant
from kernelpick.kernels.authoring.op import Shape
from kernelpick.kernels.authoring.source import source_of

# Among an op's arguments, the first. No parameter of a kernel can have this name.
_LAUNCH = "the launch"

Reference = Callable[..., Mapping[str, torch.Tensor]]


@dataclass(frozen=True)
class _Call:
    """`allowed` is settled beforehand, since pruning may read tensors, which it could not do in a graph's capture."""

    launch: CapturedLaunch
    names: Sequence[str]
    allowed: Sequence[Any]

    def on(self, buffers: Sequence[Any]) -> tuple[Args, Kwargs]:
        return self.launch.on(dict(zip(self.names, buffers, strict=True)))


@dataclass(frozen=True)
class _Run:
    """Checked as an engine launches it, and timed as Triton's autotuner does, between the hooks."""

    definition: Definition

    def __call__(self, values: Values, call: _Call, *buffers: Any) -> None:
        self.definition.launch(self.definition.pick(values, call.allowed), *call.on(buffers))

    def repeatable(self, values: Values, call: _Call, *buffers: Any) -> None:
        definition, (args, kwargs) = self.definition, call.on(buffers)
        config = definition.pick(values, call.allowed)
        named, saved = definition.hook_arguments(config, args, kwargs), {}
        if definition.pre_hook:
            definition.pre_hook(named)
        else:
            for name in definition.reset_to_zero:
                if named.get(name) is not None:
                    named[name].zero_()
            saved = {name: named[name].clone() for name in definition.restore_value if named.get(name) is not None}
        try:
            definition.launch(config, args, kwargs)
        except Exception as error:
            if definition.post_hook:
                definition.post_hook(named, exception=error)
            raise
        if definition.post_hook:
            definition.post_hook(named, exception=None)
        else:
            for name, before in saved.items():
                named[name].copy_(before)


@dataclass(frozen=True)
class _Described(Variant):
    """Its code is the kernel's alone, as an engine works it out without the function that tunes it."""

    spec: VariantSpec | None = None
    contract: Sequence[Any] = ()

    def describe(self) -> VariantSpec:
        assert self.spec
        source = self.spec.source + source_of(*self.contract, without=TunedKernel)[0][:8]
        return replace(self.spec, source=source)


@dataclass(frozen=True)
class _Subject:
    """`originals` has the values that the examples' texts stand for."""

    definition: Definition
    function: Callable[[Shape, Inputs], object]
    originals: Mapping[tuple[str, object], Any]
    given_reference: Reference | None
    given_tolerance: Tolerance | Mapping[str, Tolerance] | None
    scratch: Sequence[str]
    cold: Sequence[str] | None

    @property
    def rotated(self) -> Sequence[str]:
        return self.definition.fn.arg_names if self.cold is None else self.cold

    def _label(self, name: str, tensor: torch.Tensor) -> str:
        # A family's sizes share the copies of what is cold, and one size's indices would lead another astray.
        return f"{name} (integers)" if self.cold is None and not tensor.is_floating_point() else name

    def inputs(self, shape: Shape, new: Inputs) -> dict[str, Any]:
        definition = self.definition
        if new.device.type == "cpu" and not definition.is_interpreted:
            raise KernelpickError("a Triton kernel needs a GPU. To try this out on a CPU, set TRITON_INTERPRET=1")
        given = {name: self.originals.get((name, value), value) for name, value in shape.items()}
        with skipping_meta_launches():
            with new.device:
                args, kwargs = find_launch(definition, lambda: self.function(given, new), Values(shape))
            allowed = self._rehearsed(args, kwargs) if is_meta(args, kwargs) else definition.allowed(args, kwargs)
        launch, buffers = CapturedLaunch.of(definition.fn.arg_names, args, kwargs, self._label)
        arguments = dict.fromkeys(self.rotated) | buffers
        return {_LAUNCH: _Call(launch, list(arguments), allowed), **arguments}

    def _rehearsed(self, args: Args, kwargs: Kwargs) -> Sequence[Any]:
        """The configs to compile. A heuristic or a hook that needs values raises here, where no config is blamed."""
        try:
            allowed = self.definition.allowed(args, kwargs)
        except Exception:  # noqa: BLE001 - pruning may want values or a device, and will have them when it counts.
            allowed = self.definition.configs
        self.definition.launch(allowed[0], args, kwargs)
        return allowed

    def reference(self, **buffers: Any) -> dict[str, Any]:
        call: _Call = buffers.pop(_LAUNCH)
        scratch = {view.buffer: None for name in self.scratch if (view := call.launch.view(name))}
        wanted = self._referred(call.launch, buffers) if self.given_reference else self._defaulted(call, buffers)
        if not wanted.keys() - scratch.keys():
            raise KernelpickError("there is no output to check: the kernel or its reference must write an argument")
        return wanted | scratch

    def _referred(self, launch: CapturedLaunch, buffers: dict[str, Any]) -> dict[str, Any]:
        assert self.given_reference
        named, taken = self.definition.named(*launch.on(buffers)), inspect.signature(self.given_reference).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
        outputs = self.given_reference(**{name: value for name, value in named.items() if takes_all or name in taken})
        if not isinstance(outputs, Mapping):
            raise KernelpickError("the reference must give a dict, from each written argument's name to its value")
        return launch.wanted(outputs, buffers)

    def _defaulted(self, call: _Call, buffers: dict[str, Any]) -> dict[str, Any]:
        """What the default config changes is the output."""
        args, kwargs = call.launch.on(buffers)
        wanted = written_by(lambda: self.definition.launch_any(call.allowed, args, kwargs, lambda *_: None), buffers)
        for name, tensor in wanted.items():
            if tensor.is_floating_point() and name not in self.scratch and tensor.float().isnan().all():
                raise KernelpickError(f"the default config makes all of {name} NaN; give the kernel valid inputs")
        return wanted

    def tolerance(self, shape: Shape) -> Tolerance | Mapping[str, Tolerance]:
        if isinstance(self.given_tolerance, Tolerance):
            return self.given_tolerance
        usual = usual_tolerance(parse_dtypes(shape[DTYPES]))
        return defaultdict(lambda: usual, self.given_tolerance or {})


def _shapes(definition: Definition, examples: Sequence[Shape]) -> tuple[list[Values], dict[tuple[str, object], Any]]:
    """The examples as shapes, and what the user's function gets in place of each text in them."""
    if isinstance(examples, Mapping):
        raise InputError(f"{definition.name}: examples is a list of shapes; put {show(examples)} in brackets")
    names = ["tokens", *map(free_name, definition.keys), DTYPES]
    if definition.tokens and definition.tokens_is_guess:  # It may turn out to hold no size.
        guess = free_name(definition.tokens)
        names += {guess for e in examples if isinstance(e, Mapping) and guess in e and not is_size(plain(e[guess]))}
    for example in examples or [{}]:
        if not isinstance(example, Mapping) or example.keys() != set(names):
            raise InputError(f"{definition.name}: each example must give {', '.join(names)}; got {show(example)}")
        if not isinstance(example[DTYPES], str):
            raise InputError(f"{definition.name}: write dtypes as 'bf16-bf16-fp32', got {show(example[DTYPES])}")
    pairs = [(name, example[name]) for example in examples for name in names]
    originals = {
        (name, text): parse_dtypes(value) if name == DTYPES else value
        for name, value in pairs
        if isinstance(text := plain(value), str)
    }
    return [Values({name: plain(example[name]) for name in names}) for example in examples], originals  # type: ignore[return-value]


def tunable(
    kernel: Any,
    examples: Sequence[Shape],
    *,
    reference: Reference | None = None,
    tolerance: Tolerance | Mapping[str, Tolerance] | None = None,
    scratch: Sequence[str] = (),
    cold: Sequence[str] | None = None,
) -> Callable[[Callable[[Shape, Inputs], object]], Op]:
    """Makes an op of a function `(shape, new)` that makes inputs and launches `kernel`, directly or not.

    Args:
        kernel: One that has `autotune`.
        examples: Shapes that the function can make: `tokens`, the rest of the key, and `dtypes`. A campaign may
            ask for any number or flag, and for the other values that are listed here, by default the first.
        reference: Takes any of the kernel's arguments by name, and gives the wanted value of each that it writes.
            Without it, configs are checked against the default config's output, and the winners say so.
        tolerance: One for all outputs, or some by name. By default it suits the coarsest of `dtypes`, and an
            FP8 output's own rounding.
        scratch: Arguments that the kernel may write, and that are not checked.
        cold: The arguments that an engine reads from memory rather than from cache. By default all floating ones.
    """
    tuned = next((layer for layer in layers(kernel) if isinstance(layer, TunedKernel)), None)
    if tuned is None:
        raise InputError(f"tunable needs a kernel that has kernelpick.engines.autotune, got {show(kernel)}")
    definition = tuned.definition
    for bound in tolerance.values() if isinstance(tolerance, Mapping) else [tolerance or usual_tolerance(())]:
        if not isinstance(bound, Tolerance):
            raise InputError(f"{definition.name}: tolerance must be a Tolerance(worst, rms), got {show(bound)}")
    for name in (*scratch, *(cold or ()), *(tolerance if isinstance(tolerance, Mapping) else ())):
        if name not in tuned.arg_names:
            raise InputError(f"{definition.name}: {unknown('argument', name, tuned.arg_names)}")
    shapes, originals = _shapes(definition, examples)

    def decorate(function: Callable[[Shape, Inputs], object]) -> Op:
        subject = _Subject(definition, function, originals, reference, tolerance, scratch, cold)
        check = AGAINST_REFERENCE if reference else AGAINST_DEFAULT
        specs, default = definition.variants(check, definition.space.rule, "")
        contract = function, reference, tolerance, tuple(scratch)
        against = "a reference" if reference else "its default config's output"
        return Op(
            name=definition.name,
            summary=f"The Triton kernel {definition.function.__name__}, checked against {against}.",
            fields=fields_of(shapes),
            variants=[_Described(name, _Run(definition), spec=spec, contract=contract) for name, spec in specs.items()],
            defaults=[default],
            inputs=subject.inputs,
            reference=subject.reference,
            tolerance=subject.tolerance,
            cold=subject.rotated,
            examples=[dict(shape) for shape in shapes],
            baseline="default",
        )

    return decorate
