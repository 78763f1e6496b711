"""What `generate` needs to know about a state that cannot be rolled back."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin
from transformers.generation import GenerationMode

from .cache_tricore import TriCoreCache, token_checksum
from .configuration_tricore import TriCoreConfig
from .inputs_tricore import CACHE_NAME, check_token_ids, pick_cache


def _check_continuation(cache: TriCoreCache, prompt: Tensor, attention_mask: Tensor | None) -> None:
    """Refuse every prompt from which Transformers would silently drop tokens, or feed some twice."""
    seen, length = cache.seen_tokens, prompt.shape[1]
    if attention_mask is not None and attention_mask.shape[1] == seen + length:
        return  # the prompt holds only new tokens
    if attention_mask is not None and attention_mask.shape[1] != length:
        problem = f"attention_mask has {attention_mask.shape[1]} columns for {length} tokens"
    elif length <= seen:
        problem = f"the prompt has only {length}"
    elif prompt.ndim == 2 and (
        cache.checksum is None or not torch.equal(token_checksum(prompt[:, :seen]).cpu(), cache.checksum.cpu())
    ):
        problem = "the prompt does not start with them"
    else:
        return
    raise ValueError(
        f"The cache has read {seen} tokens, and {problem}. Pass either those tokens followed by at least one more, "
        f"or only the unread tokens with an attention_mask of {seen} more columns. A cache returned by generate() "
        "has not read the last token of its output."
    )


class TriCoreGenerationMixin(GenerationMixin):
    config: TriCoreConfig
    # Assisted and prompt-lookup decoding would have to take rejected tokens out of the state again.
    _supported_generation_modes = (
        GenerationMode.GREEDY_SEARCH,
        GenerationMode.SAMPLE,
        GenerationMode.BEAM_SEARCH,
        GenerationMode.BEAM_SAMPLE,
    )

    def generate(self, inputs: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """Transformers' `generate`, after checking that a given cache and prompt belong together."""
        prompt = kwargs.get("input_ids") if inputs is None else inputs
        if kwargs.get("inputs_embeds") is not None:
            prompt = kwargs["inputs_embeds"]
        elif prompt is not None:
            check_token_ids(prompt, self.config.vocab_size, may_sync=True)
        cache = pick_cache(kwargs.pop("past_key_values", None), kwargs.pop("cache", None))
        if cache is not None:
            if prompt is None:
                raise ValueError("generate() needs a prompt to continue from a cache.")
            cache.check_fits(self.config, len(prompt))
            if cache.seen_tokens:
                _check_continuation(cache, prompt, kwargs.get("attention_mask"))
                if prompt.ndim == 3 and kwargs.get("attention_mask", prompt).shape[1] != prompt.shape[1]:
                    raise ValueError("With a cache, inputs_embeds must start with the tokens that it has read.")
            kwargs[CACHE_NAME] = cache
        return super().generate(inputs, *args, **kwargs)  # type: ignore[misc]

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def _prepare_position_ids_for_generation(self, *args: Any, **kwargs: Any) -> None:
        """Positions only mark document starts, and a position 0 that nobody asked for would wipe a given cache."""

    def _prepare_cache_for_generation(  # type: ignore[override]
        self, generation_config: GenerationConfig, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        super()._prepare_cache_for_generation(generation_config, model_kwargs, *args, **kwargs)  # type: ignore[misc]
        cache = model_kwargs.get(CACHE_NAME)
        if cache is None:
            if generation_config.use_cache is not False:
                model_kwargs[CACHE_NAME] = TriCoreCache()
            return
        if generation_config.use_cache is False:
            raise ValueError("generate() cannot continue from a cache with use_cache=False.")
        if cache.seen_tokens and generation_config.prefill_chunk_size is not None:
            raise ValueError("prefill_chunk_size cannot continue from a cache. Feed long text with TriCoreStream.")
        copies = max(generation_config.num_beams or 1, generation_config.num_return_sequences or 1)
        if copies > 1:  # the caller's cache keeps its batch size, and is left as it was
            model_kwargs[CACHE_NAME] = cache = cache.detach()
            cache.batch_repeat_interleave(copies)
