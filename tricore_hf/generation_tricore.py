"""What `generate` needs to know about a state that cannot be rolled back."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin
from transformers.generation import GenerationMode

from .cache_tricore import TriCoreCache, token_checksum
from .configuration_tricore import TriCoreConfig
from .inputs_tricore import CACHE_NAME, check_token_ids, moved_to, pick_cache

_NOT_FOR_FORWARD = ("next_sequence_length", "is_first_iteration", "labels")


def _has_read_start_of(cache: TriCoreCache, prompt: Tensor, attention_mask: Tensor | None) -> bool:
    seen = cache.seen_tokens
    checksum = token_checksum(prompt[:, :seen], None if attention_mask is None else attention_mask[:, :seen])
    return cache.checksum is not None and torch.equal(checksum.cpu(), cache.checksum.cpu())


def _check_continuation(cache: TriCoreCache, prompt: Tensor, attention_mask: Tensor | None) -> None:
    """Refuse every prompt from which Transformers would silently drop tokens, or feed some twice."""
    seen, (batch, length) = cache.seen_tokens, prompt.shape
    if attention_mask is not None and attention_mask.shape == (batch, seen + length):
        return  # the prompt holds only new tokens
    if attention_mask is not None and attention_mask.shape != prompt.shape:
        problem = f"attention_mask has the shape {list(attention_mask.shape)} for {length} tokens"
    elif length <= seen:
        problem = f"the prompt has only {length}"
    elif not _has_read_start_of(cache, prompt, attention_mask):
        problem = "the prompt does not start with them, masked as they were when read"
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

    def generate(self, inputs: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        """Transformers' `generate`, after checking that a given cache and prompt belong together."""
        prompt = kwargs.get("input_ids") if inputs is None else inputs
        if prompt is not None:
            check_token_ids(prompt, self.config.vocab_size, may_sync=True)
        cache = pick_cache(kwargs.pop("past_key_values", None), kwargs.pop("cache", None))
        if cache is not None and cache.seen_tokens:
            if kwargs.get("inputs_embeds") is not None:  # nothing would tell whether they have been read already
                raise ValueError("generate() cannot continue a cache with inputs_embeds. Feed them to the model first.")
            if prompt is None:
                raise ValueError("generate() needs a prompt to continue from a cache.")
            cache.check_fits(self.config, len(prompt))
            _check_continuation(cache, prompt, kwargs.get("attention_mask"))
        if cache is not None:
            kwargs[CACHE_NAME] = cache
        return super().generate(inputs, *args, **kwargs)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, *args: Any, inputs_embeds: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        if kwargs.get("next_sequence_length") == 1 and inputs_embeds is None and kwargs.get("position_ids") is None:
            # The library's general version inspects signatures at every token, for a fifth of a small model's time.
            passed_on = {name: x for name, x in kwargs.items() if name not in _NOT_FOR_FORWARD}
            return {"input_ids": moved_to(self.device, input_ids[:, -1:]), **passed_on}
        # Transformers drops ids that are given beside embeddings, and the token roles need them.
        inputs = super().prepare_inputs_for_generation(input_ids, *args, inputs_embeds=inputs_embeds, **kwargs)
        embeddings = inputs.get("inputs_embeds")
        if embeddings is not None and input_ids.shape == embeddings.shape[:2]:
            inputs["input_ids"] = input_ids.to(embeddings.device)
        return inputs

    def _prepare_attention_mask_for_generation(
        self, inputs_tensor: Tensor, generation_config: GenerationConfig, *args: Any, **kwargs: Any
    ) -> Tensor:
        mask = super()._prepare_attention_mask_for_generation(inputs_tensor, generation_config, *args, **kwargs)
        if generation_config.pad_token_id in self.config.role_token_ids and not mask.all():
            raise ValueError(
                f"pad_token_id {generation_config.pad_token_id} has a role, and generate() would hide that token as "
                "padding. Pass an attention_mask, or choose a pad token without a role."
            )
        return mask

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def _prepare_position_ids_for_generation(self, *args: Any, **kwargs: Any) -> None:
        """Positions only mark document starts, and a position 0 that nobody asked for would wipe a given cache."""

    def _prepare_cache_for_generation(
        self, generation_config: GenerationConfig, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        super()._prepare_cache_for_generation(generation_config, model_kwargs, *args, **kwargs)
        if generation_config.is_assistant:
            raise ValueError("TriCore cannot draft for assisted generation: its state cannot be rolled back.")
        if generation_config.prefill_chunk_size is not None and model_kwargs.get("inputs_embeds") is not None:
            raise ValueError("prefill_chunk_size splits only input_ids, and cannot be used with inputs_embeds.")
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
