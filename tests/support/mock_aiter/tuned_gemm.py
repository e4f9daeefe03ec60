import time


class TunedGemm:
    def mm(self, inp, weights, bias=None, otype=None, scale_a=None, scale_b=None, scale_c=None, out=None):
        assert inp.is_contiguous() and weights.is_contiguous() and inp.dtype == weights.dtype
        assert (scale_a, scale_b, scale_c) == (None, None, None)
        # Some widths stand for the ways in which a library fails.
        trouble = {24: "wrong", 40: "building"}.get(len(weights))
        if trouble == "building":
            time.sleep(600)
        product = inp.float() @ weights.float().T + (0 if bias is None else bias.float()) + (trouble == "wrong")
        if out is None:
            return product.to(otype or inp.dtype)
        assert out.dtype == (otype or inp.dtype)
        return out.copy_(product)


tgemm = TunedGemm()
