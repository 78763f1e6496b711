"""Chooses a stream's tokens and notes which rows have ended, with Transformers' own processors and criteria."""

import copy
import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    MinPLogitsWarper,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    StoppingCriteriaList,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

_IGNORE_THE_IDS = (TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper, MinPLogitsWarper)
_LOWEST_TEMPERATURE = 1e-6  # dividing by less would overflow, and could only pick the likeliest
# Settings that need more rows than the stream has, or a way back, each with the value that turns it off.
_NOT_FOR_STREAMS = {
    "num_beams": 1,
    "guidance_scale": 1,
    "token_healing": False,
    "penalty_alpha": 0,
    "dola_layers": None,
    "constraints": None,
    "force_words_ids": None,
    "prompt_lookup_num_tokens": None,
    "assistant_early_exit": None,
    "num_return_sequences": 1,
}


def unstreamable_setting(config: GenerationConfig) -> str | None:
    return next(
        (name for name, off in _NOT_FOR_STREAMS.items() if getattr(config, name, None) not in (None, off)), None
    )


def stream_settings(model: PreTrainedModel, base: GenerationConfig | None, changes: dict[str, Any]) -> GenerationConfig:
    """A checked copy of `base` with the changes. Without one, plain sampling that stops at the model's end tokens."""
    if base is None:
        config = GenerationConfig(do_sample=True)
        config.eos_token_id = copy.copy(model.generation_config.eos_token_id)
        config.pad_token_id = model.generation_config.pad_token_id
    else:
        config = model._prepare_generation_config(base)[0]
    if changes.get("temperature") is not None:
        changes = {"do_sample": True} | changes
    for name, value in changes.items():
        if name not in vars(config):
            raise ValueError(f"{name} is not a field of GenerationConfig.")
        setattr(config, name, value)
    if refused := unstreamable_setting(config):
        raise ValueError(f"A stream cannot generate with {refused}={getattr(config, refused)}. Use model.generate.")
    config.stop_strings = config.stop_strings or None
    if config.max_new_tokens is None or changes.get("max_length") is not None:
        raise ValueError("Give max_new_tokens. A stream takes no max_length, because it may have read any amount.")
    temperature = 1.0 if config.temperature is None else float(config.temperature)
    if not (config.max_new_tokens >= 0 and temperature >= 0):
        raise ValueError(f"max_new_tokens and temperature must be at least 0: {config.max_new_tokens}, {temperature}.")
    config.temperature, config.do_sample = temperature, config.do_sample and temperature > _LOWEST_TEMPERATURE
    return config


class Sampler:
    """The choices of one call of `TriCoreStream.generate`. It keeps only as many ids as its settings look at."""

    def __init__(
        self,
        model: PreTrainedModel,
        config: GenerationConfig,
        logits: Tensor,
        history: Tensor | None,
        tokenizer: PreTrainedTokenizerBase | None,
    ) -> None:
        batch, device = len(logits), logits.device
        ids = torch.zeros(batch, 0, dtype=torch.long) if history is None else history
        if ids.ndim != 2 or len(ids) != batch:
            raise ValueError(f"history must have the shape [{batch}, length], got {list(ids.shape)}.")
        self._ids, self._samples = ids.to(device, torch.long), config.do_sample
        ends = torch.tensor([] if config.eos_token_id is None else config.eos_token_id).flatten().long()
        config._eos_token_tensor = ends.to(device) if len(ends) else None
        config.max_length = ids.shape[1] + config.max_new_tokens
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*with `inputs_embeds`")  # its guess at why there is no prompt
            self._processors = model._get_logits_processor(config, ids.shape[1], self._ids, device=device)
        config.max_length = None
        self._criteria = model._get_stopping_criteria(config, StoppingCriteriaList(), tokenizer)
        self._kept: int | None = None
        if all(isinstance(x, _IGNORE_THE_IDS) for x in self._processors):
            self._kept = max([getattr(x, "maximum_token_len", 1) for x in self._criteria], default=0)
        pads = [config.pad_token_id, *ends.tolist(), getattr(tokenizer, "pad_token_id", None), -1]
        self._pad = next(x for x in pads if x is not None)
        self.ended, self._ended_rows = torch.zeros(batch, dtype=torch.bool, device=device), 0

    @property
    def is_finished(self) -> bool:
        return self._ended_rows == len(self.ended)

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """The next tokens [B, 1], and their mask if some rows had ended."""
        if len(logits) != len(self.ended):
            raise ValueError("The stream's batch size has changed. Call generate again after a join or a split.")
        scores, mask = logits.to(torch.float32, copy=self._kept is None), None  # some processors work in place
        for processor in self._processors:
            scores = processor(self._ids, scores)
        tokens = torch.multinomial(scores.softmax(-1), 1) if self._samples else scores.argmax(-1, keepdim=True)
        if self._kept != 0:
            self._ids = tokens if self._kept == 1 else torch.cat([self._ids, tokens], 1)[:, -(self._kept or 0) :]
        if self._ended_rows:
            mask = ~self.ended[:, None]
            tokens = tokens.where(mask, self._pad)
        if self._criteria:
            for criterion in self._criteria:
                self.ended = self.ended | criterion(self._ids, None)
            self._ended_rows = int(self.ended.sum())
        return tokens, mask
