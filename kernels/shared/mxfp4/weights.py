"""The weights of one projection of all the experts, shuffled once to the layout that suits their device."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from kernelpick.core.errors import InputError, show, unknown
from kernelpick.kernels.authoring.arguments import expect_size, expect_tensor
from kernelpick.kernels.authoring.op import Op
from kernelpick.kernels.runtime.dispatch import resolve_family
from kernelpick.kernels.shared.mxfp4 import layouts
from kernelpick.kernels.shared.mxfp4.layouts import GROUP, LAYOUTS, Form

# Shuffling takes a few times the bytes that it moves, so it goes this many at a time.
_CHUNK_BYTES = 2**26
# The ops whose winners say which layout is best, by stage. Each enters itself.
STAGE_OPS: dict[int, Op] = {}
_AS_BYTES = (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)


@dataclass(frozen=True, eq=False, repr=False)
class Mxfp4Weights:
    """`[experts, n, k]` weights as E2M1 codes, with one E8M0 scale for each 32 along `k`. Make them with a `from_*`.

    A scale byte `s` means `2 ** (s - 127)`: so 0 is `2 ** -127`, not zero. 255 is NaN; 252 to 254 may overflow.

    >>> w, scale = torch.full((4, 32, 32), 0x52, dtype=torch.uint8), torch.full((4, 32, 2), 128, dtype=torch.uint8)
    >>> weights = Mxfp4Weights.from_plain(w, scale, layout="aiter")
    >>> weights.shape, weights.dequantize()[0, 0, :2]
    ((4, 32, 64), tensor([2., 6.]))

    Each constructor takes these keywords:
        layout: One of the layouts, or `"best"` for the one that the resolver names for the tensors' device.
        stage, top_k: 1 for the gate and up projection and 2 for the down projection; and the experts for each token.
            They help to find the tuned family. A conversion to another format also puts stage 1's rows in its order.
    """

    codes: Tensor
    scales: Tensor
    form: Form
    stage: int | None = None

    @classmethod
    def from_plain(
        cls, w: Tensor, scale: Tensor, *, stage: int | None = None, top_k: int | None = None, layout: str = "best"
    ) -> Self:
        """From `w [experts, n, k / 2]`, the even element in the low nibble, and `scale [experts, n, k / 32]`.

        For stage 1, all the gate rows come first and then all the up rows.
        """
        return cls._plain(w, scale, interleaved=False).to(stage=stage, top_k=top_k, layout=layout)

    @classmethod
    def from_gpt_oss(
        cls, blocks: Tensor, scales: Tensor, *, stage: int | None = None, top_k: int | None = None, layout: str = "best"
    ) -> Self:
        """From a checkpoint's `*_blocks [experts, n, k / 32, 16]` and `*_scales`.

        The rows keep their order, gate and up alternating, so the checkpoint's bias is passed as it is.
        """
        blocks = _bytes(blocks)
        expect_tensor("blocks", blocks, ("experts", "n", "k / 32", GROUP // 2), (torch.uint8,))
        return cls._plain(blocks.flatten(2), scales, interleaved=stage != 2).to(stage=stage, top_k=top_k, layout=layout)

    @classmethod
    def from_aiter(
        cls,
        w: Tensor,
        scale: Tensor,
        gate_up: bool = False,
        *,
        stage: int | None = None,
        top_k: int | None = None,
        layout: str | None = None,
    ) -> Self:
        """From what `shuffle_weight_a16w4(w, 16, gate_up)` and `shuffle_scale_a16w4` gave.

        Unless a `layout` is asked for, the tensors are used as they are, with no copy.
        """
        w, scale = _bytes(w), _bytes(scale)
        expect_tensor("w", w, ("experts", "n", "k / 2"), (torch.uint8,), contiguous=True)
        experts, n, k = len(w), w.shape[1], 2 * w.shape[2]
        if not w.numel() or n % 32 or k % 128:
            raise InputError(
                f"AITER's layout needs experts, with n a multiple of 32 and k of 128; got {experts} of n={n}, k={k}. "
                "Use from_plain for weights that are not shuffled"
            )
        form = Form("aiter_gate_up" if gate_up else "aiter", n, k)
        size = form.stored_sizes(experts)[1]
        flat = isinstance(scale, Tensor) and scale.dim() != 3
        expect_tensor("scale", scale, (experts * n, size[2]) if flat else size, (torch.uint8,), w.device, True)
        return cls(w, scale.view(size), form).to(stage=stage, top_k=top_k, layout=layout or form.layout)

    @classmethod
    def _plain(cls, w: Tensor, scale: Tensor, interleaved: bool) -> Self:
        w, scale = _bytes(w), _bytes(scale)
        expect_tensor("w", w, ("experts", "n", "k / 2"), (torch.uint8,))
        experts, n, k = len(w), w.shape[1], 2 * w.shape[2]
        if not w.numel() or k % GROUP:
            raise InputError(f"w must not be empty, and its rows must be whole groups of 16 bytes; got {list(w.shape)}")
        expect_tensor("scale", scale, (experts, n, k // GROUP), (torch.uint8,), w.device)
        return cls(w.contiguous(), scale.contiguous(), Form("plain", n, k, interleaved))

    @property
    def shape(self) -> tuple[int, int, int]:
        """`(experts, n, k)`, without any padding."""
        return len(self.codes), self.form.n, self.form.k

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def layout(self) -> str:
        return self.form.layout

    @property
    def kpack(self) -> int:
        """How many bytes of one row lie together."""
        return LAYOUTS[self.layout].kpack or self.form.k // 2

    def __repr__(self) -> str:
        return f"Mxfp4Weights(shape={self.shape}, layout={self.layout!r}, device='{self.device}')"

    def to(
        self,
        device: torch.device | str | int | None = None,
        *,
        stage: int | None = None,
        top_k: int | None = None,
        layout: str = "best",
    ) -> Self:
        """The same weights on another device or in another layout."""
        stage = self.stage if stage is None else stage
        if stage not in (None, 1, 2):
            raise InputError(f"stage must be 1 (gate and up) or 2 (down), got {show(stage)}")
        if stage == 1 and self.form.n % 2:
            raise InputError(f"stage 1 needs as many gate rows as up rows, so an even n; got {self.form.n}")
        if top_k is not None:
            expect_size("top_k", top_k)
        if not isinstance(layout, str) or (layout != "best" and layout not in LAYOUTS):
            raise InputError(unknown("layout", layout, ["best", *LAYOUTS]))
        place = self.device if device is None else torch.empty(0, device=device).device
        if place.type not in ("cpu", "cuda"):
            raise InputError(f"the device must be a CUDA or ROCm GPU, or the CPU; got {place}")
        layout = self._best_layout(place, stage, top_k) if layout == "best" else layout
        if layout == self.layout:
            return type(self)(self.codes.to(place), self.scales.to(place), self.form, stage)
        if LAYOUTS[layout].gate_up and self.form.n % 32:
            raise InputError(f"the layout {layout} needs n to be a multiple of 32, got {self.form.n}. Use aiter")
        form, wide = self.form._replace(layout=layout), False
        codes, scales = (
            torch.empty(size, dtype=torch.uint8, device=place) for size in form.stored_sizes(self.shape[0])
        )
        step = max(1, _CHUNK_BYTES // codes[0].nbytes)
        for part in (slice(first, first + step) for first in range(0, len(codes), step)):
            plain = layouts.load(self.codes[part].to(place), self.scales[part].to(place), self.form)
            codes[part], scales[part] = layouts.store(*plain, form)
            wide = wide or (LAYOUTS[layout].planes and layouts.is_wide(*plain))
        return type(self)(codes, scales, form._replace(wide=wide), stage)

    def _best_layout(self, device: torch.device, stage: int | None, top_k: int | None) -> str:
        experts, n, k = self.shape
        known = {"experts": experts} | ({} if top_k is None else {"top_k": top_k})
        families = {2: {"model_dim": n, "inter_dim": k}} | ({} if n % 2 else {1: {"model_dim": k, "inter_dim": n // 2}})
        index = -1 if device.type == "cpu" else device.index
        choices = [resolve_family(STAGE_OPS[s], index, known | families[s]) for s in families if stage in (None, s)]
        return str(min(choices, key=lambda choice: choice.evidence == "none").fields["layout"])

    def to_plain(self) -> tuple[Tensor, Tensor]:
        """`w` and `scale`. Known to be stage 1, they have the gate rows first; otherwise the rows stay as given."""
        return self._rows(interleaved=False)

    def to_gpt_oss(self) -> tuple[Tensor, Tensor]:
        """`blocks` and `scales`. Known to be stage 1, gate and up rows alternate; otherwise they stay as given."""
        w, scale = self._rows(interleaved=True)
        return w.view(*scale.shape, GROUP // 2), scale

    def to_aiter(self, gate_up: bool = False) -> tuple[Tensor, Tensor]:
        """AITER's `w` and 2-D `scale`, padded with zero codes to its multiples. Stage 1 has its gate rows first."""
        source = replace(self, stage=1) if gate_up else self
        if source.stage == 1 and self.form.n % 32:
            raise InputError(f"AITER's stage 1 needs n to be a multiple of 32, got {self.form.n}; pad each half first")
        if self.form.interleaved:
            if source.stage is None:
                raise InputError("AITER orders stage 1's rows otherwise than gpt-oss; give from_gpt_oss the stage")
            source = self._plain(*source.to_plain(), interleaved=False)
        shuffled = source.to(layout="aiter_gate_up" if gate_up else "aiter")
        return shuffled.codes, shuffled.scales.flatten(0, 1)

    def _rows(self, interleaved: bool) -> tuple[Tensor, Tensor]:
        plain = self.to(layout="plain")
        if self.stage != 1 or interleaved == self.form.interleaved:
            return plain.codes, plain.scales
        halves = (2, -1) if interleaved else (-1, 2)
        w, scale = (tensor.unflatten(1, halves).transpose(1, 2).flatten(1, 2) for tensor in (plain.codes, plain.scales))
        return w, scale

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weights as `[experts, n, k]`, rows as given. fp32 and bf16 hold them exactly, short of overflow."""
        return layouts.dequantize(*self._rows(self.form.interleaved)).to(dtype)


def _bytes(tensor: Any) -> Any:
    return tensor.view(torch.uint8) if isinstance(tensor, Tensor) and tensor.dtype in _AS_BYTES else tensor
