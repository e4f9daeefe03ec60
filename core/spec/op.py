"""Op descriptions: everything that makes a choice legal, as data that travels in the snapshot."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from kernelpick.core.errors import InputError, UnknownOpError, show, unknown
from kernelpick.core.hardware.target import FACT_NAMES, Target
from kernelpick.core.spec.fields import TOKENS, Field, bucket_of, check_fields
from kernelpick.core.spec.imported import OPS as IMPORTED_OPS
from kernelpick.core.spec.rules import parse_rule
from kernelpick.core.values import Candidate, Value, Values, spell

_NAME = re.compile(r"[A-Za-z_][\w.]{0,99}", re.ASCII)
_RESERVED = FACT_NAMES | {"op", "target", "toolchain", "variant"}
_MAX_TARGETS = 64
MAX_BUCKETS = 256
CONTRACT_MARK = "."
PYTORCH = "PyTorch"
ENTRY_POINTS = "kernelpick.ops"
_GONE = "names a variant that has gone"


@dataclass(frozen=True)
class Param:
    """A searched parameter. It exists only on targets where `when` holds; its first value is the neutral one."""

    values: Sequence[Value]
    when: str = "True"

    def may_equal(self, value: Value) -> bool:
        """Any number may, since variants share rules and not always their sizes."""
        return value in self.values or (isinstance(value, int) and any(isinstance(v, int) for v in self.values))


@dataclass(frozen=True)
class Default:
    """An untuned choice. The first default whose `when` holds and whose variant supports the shape answers.

    Parameters that `config` leaves out take their first value; those that the target lacks are dropped.
    """

    variant: str
    config: Mapping[str, Value]
    when: str = "True"


@dataclass(frozen=True)
class VariantSpec:
    """`supports` says what is legal. `search` only narrows which legal configs are worth a measurement.

    `source` is the hash of its code and that of the op's contract, joined by `CONTRACT_MARK`. `former` is what
    release 0.1.0 called the same source. `needs` is a module that it imports, and `installed` whether the machine
    that described it has that. Those two reach the tuner, and never a snapshot. A `listed` variant has no
    parameters: its engine lists the configs for each shape, and only the tuner asks it.
    """

    name: str
    source: str
    params: Mapping[str, Param]
    supports: str = "True"
    search: str = "True"
    compiles: bool = False
    former: str = ""
    needs: str | None = dataclasses.field(default=None, compare=False)
    installed: bool = dataclasses.field(default=True, compare=False)
    listed: bool = False

    @property
    def code(self) -> str:
        return self.source.partition(CONTRACT_MARK)[0]

    def change_since(self, source: str) -> str | None:
        """Why a result that was stored with this hash no longer holds; None if it does."""
        if source == self.source or (self.former and source == self.former):
            return None
        if source.partition(CONTRACT_MARK)[0] == self.code:
            return "the op's reference, inputs or tolerance have changed"
        return f"{self.name}'s source has changed"

    def space(self, target: Target) -> dict[str, Sequence[Value]]:
        """The parameters that exist on `target`, with their values."""
        if (space := self._spaces.get(target)) is None:
            space = {name: p.values for name, p in self.params.items() if parse_rule(p.when).holds(target.facts)}
            if len(self._spaces) < _MAX_TARGETS:
                self._spaces[target] = space
        return dict(space)

    @functools.cached_property
    def _spaces(self) -> dict[Target, dict[str, Sequence[Value]]]:
        return {}

    def complete(self, config: Mapping[str, Value], target: Target) -> Candidate:
        """`config` carried over to `target`."""
        if self.listed:
            return Candidate(self.name, Values(config))
        return Candidate(self.name, Values({name: config.get(name, v[0]) for name, v in self.space(target).items()}))

    def from_text(self, pairs: Iterable[tuple[str, str]], target: Target) -> dict[str, Value]:
        """Parameters' values from the `name=value` pairs of a command line."""
        space, config = self.space(target), {}
        for name, text in pairs:
            if name not in space:
                raise InputError(unknown(f"parameter of {self.name} on {target}", name, space))
            values = {str(value).lower(): value for value in space[name]}
            if text.lower() not in values:
                raise InputError(f"{name} must be one of {', '.join(values)}, got {show(text)}")
            config[name] = values[text.lower()]
        return config

    def misfit(self, config: Values, target: Target) -> str | None:
        """Why this config is outside the variant's space on the target; None if it is inside."""
        if self.listed:
            return None
        space = self.space(target)
        if space.keys() != config.keys():
            return f"has the parameters {sorted(config)}, but the variant now takes {sorted(space)}"
        if outside := {name: value for name, value in config.items() if value not in space[name]}:
            return f"has {spell(outside)}, which the variant does not offer"
        return None

    def objection(self, config: Values, shape: Mapping[str, Value], target: Target) -> str | None:
        """Why this config is illegal for the shape on the target; None if it is legal."""
        return self.misfit(config, target) or parse_rule(self.supports).objection({**target.facts, **shape, **config})


@dataclass(frozen=True)
class OpSpec:
    """`fields` are the family's; every op also has `tokens`. The last default that applies is the baseline.

    `requires` is the rule for which families exist. An `imported` op has no kernel here: its winners are another
    engine's entries, and `fallbacks` are the changes to a family that the engine tries when it has no file for it.
    The `incumbent` is the variant that is an engine's own kernel. `parts` are the ops that its variants dispatch to.
    `baseline` is what reports call the baseline, unless that is the incumbent. `buckets` has the upper ends of the
    buckets in which a further size is looked up. `launch` describes a Triton kernel that is tuned from a recording.
    """

    name: str
    summary: str
    fields: Sequence[Field]
    variants: Mapping[str, VariantSpec]
    defaults: Sequence[Default]
    examples: Sequence[Mapping[str, Value]] = ()
    requires: str = "True"
    imported: bool = False
    fallbacks: Sequence[Mapping[str, Value]] = ()
    incumbent: str | None = None
    parts: Sequence[str] = ()
    baseline: str = PYTORCH
    buckets: Mapping[str, Sequence[int]] = dataclasses.field(default_factory=dict)
    launch: Mapping[str, Any] | None = None
    has_ranges: bool = dataclasses.field(default=True, compare=False)  # For the tuner, and never in a snapshot.

    def __post_init__(self) -> None:
        shape_names = [field.name for field in self.shape_fields]
        self._check_names([self.name, *self.variants, *self.parts])
        self._check_names(shape_names, reserved=_RESERVED)
        known = FACT_NAMES | set(shape_names)
        for field in self.fields:
            if field.default is not None:
                field.check(field.default)
            for value, when in field.per_family:
                field.check(value)
                self._check_rule(when, FACT_NAMES)
        self._check_rule(self.requires, [field.name for field in self.fields])
        self._check_buckets()
        for variant in self.variants.values():
            self._check_names(list(variant.params), reserved=known | _RESERVED)
            for rule in (variant.supports, variant.search):
                self._check_rule(rule, known | set(variant.params))
            for name, param in variant.params.items():
                self._check_rule(param.when, FACT_NAMES)
                values = param.values
                if not values or not all(isinstance(v, int | str) for v in values) or len(set(values)) < len(values):
                    raise InputError(f"op {self.name}: {name} needs distinct whole numbers, booleans or strings")
        if not self.defaults:
            raise InputError(f"op {self.name} needs a default, so that an untuned shape has an answer")
        if self.incumbent and [default.variant for default in self.defaults] != [self.variant(self.incumbent).name]:
            raise InputError(f"op {self.name}: the incumbent {self.incumbent} must be its only default")
        if isinstance(self.parts, str) or self.name in self.parts:
            raise InputError(f"op {self.name}: parts must list the names of other ops, got {show(self.parts)}")
        for default in self.defaults:
            self._check_rule(default.when, known)
            params = self.variant(default.variant).params
            for name, value in default.config.items():
                if name not in params or value not in params[name].values:
                    raise InputError(
                        f"op {self.name}: default {name}={show(value)} is not in {default.variant}'s space"
                    )

    def _check_names(self, names: Sequence[str], reserved: Iterable[str] | None = None) -> None:
        for name in names:
            if not _NAME.fullmatch(name):
                raise InputError(f"op {show(self.name)}: the name {show(name)} must be letters, digits, _ and .")
            if reserved is not None and (name in reserved or names.count(name) > 1):
                raise InputError(f"op {self.name}: the name {name!r} is taken; choose another")

    def _check_buckets(self) -> None:
        sizes = {field.name: field for field in self.fields if field.kind == "size"}
        for name, ends in self.buckets.items():
            if name not in sizes:
                raise InputError(f"op {self.name}, buckets: {unknown('size', name, sizes)}")
            if not ends or math.prod(map(len, self.buckets.values())) > MAX_BUCKETS:
                raise InputError(f"op {self.name} needs from 1 to {MAX_BUCKETS} buckets, all its sizes combined")
            if list(ends) != sorted(set(map(sizes[name].check, ends))):
                raise InputError(f"op {self.name}: the buckets of {name} must be rising sizes, got {show(ends)}")

    def _check_rule(self, text: str, known: Iterable[str]) -> None:
        if strange := sorted(parse_rule(text).names.difference(known)):
            raise InputError(f"op {self.name}, rule {show(text)}: {unknown('name', strange[0], known)}")

    @property
    def tunes(self) -> bool:
        """Whether it has kernels here, which the tuner can run."""
        return not self.imported

    @property
    def rule(self) -> Literal["ranked", "proven", "table"]:
        """How a lookup picks: the best that can be stretched or borrowed, only a proven one, or as its engine does."""
        return "table" if self.imported else "proven" if self.incumbent else "ranked"

    @functools.cached_property
    def listed(self) -> list[str]:
        """The variants that are rows of an engine's table. Where there are any, no other is promoted."""
        return sorted(name for name, variant in self.variants.items() if variant.listed)

    @functools.cached_property
    def shape_fields(self) -> tuple[Field, ...]:
        return (TOKENS, *self.fields)

    @functools.cached_property
    def field_defaults(self) -> Values:
        return Values({field.name: field.default for field in self.fields if field.default is not None})

    def variant(self, name: str) -> VariantSpec:
        if name not in self.variants:
            raise InputError(unknown(f"{self.name} variant", name, self.variants))
        return self.variants[name]

    def shape(self, given: Mapping[str, Any]) -> Values:
        return self._required(check_fields(self.name, self.shape_fields, self._respelt(given)))

    def family(self, given: Mapping[str, Any]) -> Values:
        return self.bucketed(self._required(check_fields(self.name, self.fields, self._respelt(given))))

    def bucketed(self, family: Values) -> Values:
        """With each size that has buckets at the upper end of its own."""
        ends = {name: bucket_of(family[name], own) for name, own in self.buckets.items()}
        return Values(family, **ends) if ends else family

    def _respelt(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Engines' files write flags as 1 and 0 too, and a block's shape with or without a space."""
        if not self.imported:
            return given
        values = dict(given)
        for field in self.fields:
            value = values.get(field.name)
            if field.kind == "flag" and type(value) is int and value in (0, 1):
                values[field.name] = bool(value)
            elif field.kind == "choice" and isinstance(value, str):
                values[field.name] = value.replace(", ", ",")
        return values

    def _required(self, values: Values) -> Values:
        if objection := parse_rule(self.requires).objection(values):
            raise InputError(f"{self.name} {objection}")
        return values

    def alternatives(self, given: Mapping[str, Any], target: Target) -> list[dict[str, Any]]:
        """`given` with each per-family field that it leaves out set to each value worth trying on the target."""
        options = {
            field.name: [value for value, when in field.per_family if parse_rule(when).holds(target.facts)]
            or [field.default or field.per_family[0][0]]
            for field in self.fields
            if field.per_family and field.name not in given
        }
        return [{**given, **dict(zip(options, values, strict=True))} for values in itertools.product(*options.values())]

    def from_text(self, pairs: Iterable[tuple[str, str]]) -> dict[str, Value]:
        """Typed values from the `name=value` pairs of a command line or a URL."""
        fields = {field.name: field for field in self.shape_fields}
        given: dict[str, Value] = {}
        for name, text in pairs:
            if name in given:
                raise InputError(f"{show(name)} is given twice; give each field once")
            given[name] = fields[name].from_text(text) if name in fields else text
        return given

    def misfit(self, candidate: Candidate, target: Target) -> str | None:
        variant = self.variants.get(candidate.variant)
        return variant.misfit(candidate.config, target) if variant else _GONE

    def objection(self, candidate: Candidate, shape: Mapping[str, Value], target: Target) -> str | None:
        variant = self.variants.get(candidate.variant)
        return variant.objection(candidate.config, shape, target) if variant else _GONE

    def is_current(self, variant: str, source: str) -> bool:
        """Whether what was stored for a variant, with this hash, still holds."""
        return variant in self.variants and self.variants[variant].change_since(source) is None

    def missing(self, scope: Mapping[str, Value] = Values()) -> dict[str, str]:
        """The module that each variant lacks. With `scope`, only for those that could be legal on such facts."""
        lacking = ((name, v) for name, v in sorted(self.variants.items()) if not v.installed)
        return {name: v.needs for name, v in lacking if v.needs and parse_rule(v.supports).may_hold(scope)}

    def legal_defaults(self, shape: Mapping[str, Value], target: Target) -> Iterator[Candidate]:
        """The defaults that apply, best first."""
        scope = {**target.facts, **shape}
        for default in self.defaults:
            if parse_rule(default.when).holds(scope):
                candidate = self.variants[default.variant].complete(default.config, target)
                if self.objection(candidate, shape, target) is None:
                    yield candidate

    def baseline_at(self, shape: Mapping[str, Value], target: Target) -> Candidate | None:
        """What speed-ups are given over."""
        return [None, *self.legal_defaults(shape, target)][-1]

    def baseline_name(self, shape: Mapping[str, Value], target: Target) -> str:
        """What a family's result records. Programs read it, so a variant that runs kernels goes by its own name."""
        if self.incumbent or self.baseline == "default":
            return self.incumbent or self.baseline
        last = self.baseline_at(shape, target)
        return last.variant if last and (self.parts or self.variants[last.variant].compiles) else self.baseline

    def default(self, shape: Mapping[str, Value], target: Target) -> Candidate:
        for candidate in self.legal_defaults(shape, target):
            return candidate
        raise InputError(f"no default of {self.name} supports {spell(shape)} on {target}")

    def to_dict(self) -> dict[str, Any]:
        """What is stored and published. Released resolvers refuse a new key in a variant, and ignore one in an op."""
        document = asdict(self)
        document["former"] = {name: variant.former for name, variant in self.variants.items() if variant.former}
        for variant in document["variants"].values():
            del variant["former"], variant["needs"], variant["installed"], variant["listed"]
        document["listed"] = self.listed
        del document["has_ranges"]
        # Descriptions are hashed, and those from before these keys must keep their hashes.
        unset = [key for key in ("incumbent", "parts", "former", "buckets", "launch", "listed") if not document[key]]
        unset += ["imported", "fallbacks"] * self.tunes + ["baseline"] * (self.baseline == PYTORCH)
        return {key: value for key, value in document.items() if key not in unset}

    def describe(self) -> dict[str, Any]:
        """For people and their scripts: `to_dict` with `tokens` among the fields, and the variants as a list."""
        fields = [{"name": f.name, "valid": f.valid, "default": f.default} for f in self.shape_fields]
        document = self.to_dict()
        return document | {"fields": fields, "variants": [v for _, v in sorted(document["variants"].items())]}

    @classmethod
    def from_dict(cls, document: Mapping[str, Any]) -> OpSpec:
        variants = {
            name: VariantSpec(
                **{**v, "params": {p: Param(**param) for p, param in v["params"].items()}},
                former=document.get("former", {}).get(name, ""),
                listed=name in document.get("listed", ()),
            )
            for name, v in document["variants"].items()
        }
        return cls(
            name=document["name"],
            summary=document["summary"],
            fields=[Field(**field) for field in document["fields"]],
            variants=variants,
            defaults=[Default(**default) for default in document["defaults"]],
            examples=document.get("examples", ()),
            requires=document.get("requires", "True"),
            imported=document.get("imported", False),
            fallbacks=[dict(change) for change in document.get("fallbacks", ())] or (),
            incumbent=document.get("incumbent"),
            parts=tuple(document.get("parts", ())),
            baseline=document.get("baseline", PYTORCH),
            buckets=dict(document.get("buckets", {})),
            launch=document.get("launch"),
        )


@functools.cache
def entry_point_ops() -> set[str]:
    from importlib import metadata  # It would slow every engine's start.

    return metadata.entry_points(group=ENTRY_POINTS).names


def find_op(ops: Mapping[str, OpSpec], name: object) -> OpSpec:
    if isinstance(name, str) and name in IMPORTED_OPS and name not in ops:
        raise UnknownOpError(
            f"unknown op {name!r} here: it cannot be tuned, and answers once `kernelpick import` has read its files"
        )
    if isinstance(name, str) and name not in ops and name in entry_point_ops():
        raise UnknownOpError(
            f"unknown op {name!r} here: it is tuned where its engine is installed, and answers after that"
        )
    if not isinstance(name, str) or name not in ops:
        raise UnknownOpError(unknown("op", name, ops))
    return ops[name]
