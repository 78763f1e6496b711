"""What `generate` needs to know about a state that cannot be rolled back."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, StoppingCriteriaList
from transformers.generation import GenerationMode

from .cache_tricore import TriCoreCache, token_checksum
from .configuration_tricore import TriCoreConfig
from .inputs_tricore import (
    CACHE_NAME,
    check_mask_values,
    check_token_ids,
    check_token_shape,
    move_pads_left,
    moved_to,
    pick_cache,
)

_NOT_FOR_FORWARD = ("next_sequence_length", "is_first_iteration", "labels")


class _WatchedCriteria(StoppingCriteriaList):
    """Notes which rows have ended. Such a row has its last token still to read, and then only filler."""

    ended: Tensor | None = None
    filled: Tensor | None = None  # the rows whose newest token is filler, if there are any

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        stops = super().__call__(*args, **kwargs)
        if self.filled is not None or (self.ended is not None and self.ended.any()):
            self.filled = self.ended
        self.ended = stops if self.ended is None else self.ended | stops
        return stops


def _rows_read(cache: TriCoreCache, prompt: Tensor, unmasked: Tensor) -> Tensor:
    """Whether the cache has read the start of each row, masked in this way."""
    checksum = token_checksum(prompt[:, : cache.seen_tokens], unmasked[:, : cache.seen_tokens])
    return torch.zeros_like(unmasked[:, 0]) if cache.checksum is None else checksum == cache.checksum.to(prompt.device)


def _filler(prompt: Tensor, settings: GenerationConfig) -> Tensor:
    """Where earlier calls may have filled rows that had ended. An end token that is also the pad counts once."""
    ends = torch.as_tensor([] if settings.eos_token_id is None else settings.eos_token_id).flatten().to(prompt)
    if not len(ends):
        return torch.zeros_like(prompt, dtype=torch.bool)
    pad = ends[0] if settings.pad_token_id is None else settings.pad_token_id
    is_filler = prompt == pad
    if (ends == pad).any():
        is_filler[:, 0] = False
        is_filler[:, 1:] &= torch.isin(prompt[:, :-1], ends)
    return is_filler


def _continuation_mask(cache: TriCoreCache, prompt: Tensor, mask: Tensor | None, settings: GenerationConfig) -> Tensor:
    """The mask for the cached and the new positions.

    Refuses every prompt from which Transformers would silently drop tokens, or feed some twice.
    """
    seen, (batch, length) = cache.seen_tokens, prompt.shape
    unmasked = torch.ones_like(prompt, dtype=torch.bool) if mask is None else mask.to(prompt.device, torch.bool)
    if unmasked.shape == (batch, seen + length):
        return unmasked  # the prompt holds only new tokens
    if unmasked.shape != prompt.shape:
        problem = f"attention_mask has the shape {list(unmasked.shape)} for {length} tokens"
    elif length <= seen:
        problem = f"the prompt has only {length}"
    else:
        as_given, is_filler = _rows_read(cache, prompt, unmasked), _filler(prompt, settings)
        is_filler[:, seen:] = False
        unmasked = unmasked & (as_given[:, None] | ~is_filler)
        if as_given.all() or _rows_read(cache, prompt, unmasked).all():
            return unmasked
        problem = "the prompt does not start with them, masked as they were when read"
    raise ValueError(
        f"The cache has read {seen} tokens, and {problem}. Pass either those tokens followed by at least one more, "
        f"or only the unread tokens with an attention_mask of {seen} more columns. A cache returned by generate() "
        "has not read the last token of its output, nor the filler after a row's end."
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

    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Transformers' `generate`, with pads anywhere, after checking that a cache and a prompt belong together."""
        prompt, mask = kwargs.pop("input_ids", None) if inputs is None else inputs, kwargs.get("attention_mask")
        if mask is not None:
            check_mask_values(mask, may_sync=True)
        if prompt is not None:
            check_token_shape(prompt)
            tokens_only = prompt * mask.to(prompt) if mask is not None and mask.shape == prompt.shape else prompt
            check_token_ids(tokens_only, self.config.vocab_size, may_sync=True)
        cache = pick_cache(kwargs.pop("past_key_values", None), kwargs.pop("cache", None))
        seen = 0 if cache is None else cache.seen_tokens
        if cache is not None:
            kwargs[CACHE_NAME] = cache
        if seen:
            if kwargs.get("inputs_embeds") is not None:  # nothing would tell whether they have been read already
                raise ValueError("generate() cannot continue a cache with inputs_embeds. Feed them to the model first.")
            if prompt is None:
                raise ValueError("generate() needs a prompt to continue from a cache.")
            cache.check_fits(self.config, len(prompt))
            tokens = {name: kwargs[name] for name in ("eos_token_id", "pad_token_id") if name in kwargs}
            settings = self._prepare_generation_config(generation_config, **tokens)[0]
            given, mask = mask, _continuation_mask(cache, prompt, mask, settings)
            if given is None:  # the library's guess, which hides the pad token
                self._prepare_special_tokens(settings, True, prompt.device)
                mask[:, seen:] = self._prepare_attention_mask_for_generation(prompt[:, seen:], settings, {})
            kwargs["attention_mask"] = mask.long()
        if prompt is None or mask is None or mask.shape[:-1] != prompt.shape[:1]:
            return super().generate(prompt, generation_config, *args, **kwargs)

        unread = mask.shape[1] - seen
        ids, unmasked = prompt[:, -unread:], mask[:, seen:].to(prompt.device, torch.bool)
        if seen:
            unmasked = cache.without_filler(ids, unmasked)
            if not (unmasked.any(1).cpu() | cache.rows_with_output).all():
                raise ValueError("This cache needs at least one unread, unmasked token in each row to continue from.")
        aligned = any(kwargs.get(name) is not None for name in ("inputs_embeds", "position_ids"))
        if aligned or ids.shape != unmasked.shape or (unmasked[:, 1:] >= unmasked[:, :-1]).all():
            return super().generate(prompt, generation_config, *args, **kwargs)
        # Logits processors and stopping criteria look at the last ids, which must be each row's own.
        ids, unmasked = move_pads_left(ids, unmasked)
        kwargs["attention_mask"] = torch.cat([mask[:, :seen].to(unmasked), unmasked], 1).long()
        output = super().generate(torch.cat([prompt[:, :-unread], ids], 1), generation_config, *args, **kwargs)
        sequences = output if isinstance(output, Tensor) else output.sequences
        sequences[:, : prompt.shape[1]] = prompt.repeat_interleave(len(sequences) // len(prompt), 0)
        return output

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "generate_batch and continuous batching need a paged cache of attention's keys and values, and TriCore has "
            "no attention. Pass a padded batch to generate(), or let rows come and go with TriCoreCache.join and split."
        )

    generate_batch = init_continuous_batching

    def _sample(
        self,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        **kwargs: Any,
    ) -> Any:
        """Keeps the filler after a row's end out of a cache that the caller will see."""
        cache = kwargs.get(CACHE_NAME)
        is_seen = generation_config.return_dict_in_generate or getattr(cache, "_is_user_defined", False)
        fills = len(input_ids) > 1 and any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
        if cache is None or not (is_seen and fills):
            return super()._sample(input_ids, logits_processor, stopping_criteria, generation_config, **kwargs)
        watched = _WatchedCriteria(stopping_criteria)
        output = super()._sample(input_ids, logits_processor, watched, generation_config, watched=watched, **kwargs)
        if watched.filled is not None:
            cache.filler = torch.where(watched.filled, generation_config._pad_token_tensor.to(input_ids.device), -1)
        return output

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        *args: Any,
        inputs_embeds: Tensor | None = None,
        watched: _WatchedCriteria | None = None,
        may_replay: bool = False,
        **kwargs: Any,
    ) -> dict[str, Any]:
        if watched is not None and watched.filled is not None:
            kwargs["attention_mask"] = ~watched.filled[:, None]
        elif kwargs.get("next_sequence_length") == 1 and not kwargs.get("is_first_iteration"):
            kwargs["attention_mask"] = None  # a generated token is no pad, and a call without a mask is faster
        if kwargs.get("next_sequence_length") == 1 and inputs_embeds is None and kwargs.get("position_ids") is None:
            # The library's general version inspects signatures at every token, for a fifth of a small model's time.
            passed_on = {name: x for name, x in kwargs.items() if name not in _NOT_FOR_FORWARD}
            if may_replay and not kwargs.get("is_first_iteration"):
                passed_on["is_plain_step"] = True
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
        wants_more = generation_config.output_hidden_states or self.config.output_hidden_states
        is_refused = generation_config.disable_compile or generation_config.use_cache is False
        model_kwargs["may_replay"] = not (wants_more or model_kwargs.get("output_gates") or is_refused)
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
