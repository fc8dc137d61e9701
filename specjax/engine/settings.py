"""An engine's settings, which fix its compiled programs. A request's own options are in `Request`."""

import dataclasses

from specjax.attention.budget import LEAST_TOKENS
from specjax.core.state import MAX_DRAFTS
from specjax.drafters.vocabulary import LEAST_DRAFT_VOCABULARY
from specjax.models.load import KV_DTYPES
from specjax.utils.errors import SpecjaxError, quoted
from specjax.utils.fields import check_fields, choice, option
from specjax_kernels import BACKENDS, PAGE_SIZE


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """docs/cli.md describes each field. None leaves the choice to the method, the backend or the model."""

    method: str | None = None
    draft_length: int | None = option(None, 0, MAX_DRAFTS)
    draft_window: int | None = option(None, 0, 2**24)
    verifier: str | None = choice(None, "full", "dustin")
    ngram_min: int = 2
    ngram_max: int = 4
    kv_budget: int | None = option(None, LEAST_TOKENS, 2**24)
    kv_share: float | None = option(None, 0, 1)
    fit_bias: bool = True
    refresh: bool = True
    refresh_layer: int | None = None
    synchronized: bool = False
    self_draft: str = choice("auto", "auto", "always", "never")
    calibration: str | None = None
    dtype: str = choice("auto", "auto", "bfloat16", "float16", "float32")
    kv_dtype: str = choice("auto", *KV_DTYPES)
    int4: str | None = choice(None, "none", "drafter", "all")
    int8: str | None = choice(None, "none", "drafter", "all")
    draft_vocabulary: int | None = option(None, LEAST_DRAFT_VOCABULARY, 2**24)
    backend: str = choice("auto", "auto", *BACKENDS)
    tensor_parallel: int = option(1, 1)
    batch_size: int = option(1, 1, 4096)
    max_context: int | None = option(None, 2, 2**24)
    kv_tokens: int | None = option(None, 2, 2**30)
    device_kv_bytes: int | None = option(None, 1)
    page_size: int = option(PAGE_SIZE, 1, 4096)
    prefill_chunk: int | None = option(None, 1, 2**16)
    prefix_cache: bool = True
    prompt_cache: str | None = None
    prompt_cache_bytes: int = option(32 << 30, 1)
    output_cache_tokens: int = option(2**15, 0, 2**24)
    offload: str | None = choice(None, "auto", "always", "never")
    offload_chunk: int | None = option(None, 2, 2**16)
    offload_tail: int | None = option(None, 0, 2**24)
    host_kv_bytes: int | None = option(None, 0)
    full_restore: bool = False
    zero_copy: str = choice("auto", "auto", "always", "never")
    overlap: str = choice("auto", "auto", "always", "never")

    def __post_init__(self) -> None:
        check_fields(self)
        if {self.int4, self.int8} <= {"drafter", "all"}:
            raise SpecjaxError(
                f"int4={self.int4} and int8={self.int8} both round the drafter's weights; set one to none"
            )
        if self.prompt_cache is not None and (not self.prompt_cache.strip() or "\0" in self.prompt_cache):
            raise SpecjaxError(f"prompt_cache must be a folder's path, not {quoted(self.prompt_cache)}")
        if self.kv_tokens is not None and self.device_kv_bytes is not None:
            raise SpecjaxError("kv_tokens and device_kv_bytes both set the KV budget; give only one")
        if self.full_restore and self.zero_copy == "always":
            raise SpecjaxError("full_restore copies history to the device and zero_copy does not; choose one")
        if (self.offload_chunk or 0) % (step := 2 * self.page_size):
            raise SpecjaxError(
                f"offload_chunk must be a multiple of {step}, twice page_size; change one of them"
            )
