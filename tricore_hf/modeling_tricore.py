"""TriCore for Transformers. The architecture comes from the bedrock-tricore package."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers import initialization as init
from transformers.modeling_outputs import (
    BaseModelOutputWithPast,
    CausalLMOutputWithPast,
    SequenceClassifierOutputWithPast,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import can_return_tuple

from .block_tricore import SMALL_INIT_STD, Gates, Lookback, TriCoreBlock, init_linear, orthogonal
from .cache_tricore import TriCoreCache
from .configuration_tricore import ROLE_FIELDS, TriCoreConfig
from .generation_tricore import TriCoreGenerationMixin
from .inputs_tricore import (
    CACHE_NAME,
    at_last_unmasked,
    check_embeddings,
    check_token_ids,
    mark_pads_and_starts,
    pick_cache,
)
from .loss_tricore import next_token_loss
from .ops_tricore import RESET_TRACE
from .publishing_tricore import PublishesItsFolder


@dataclass
class BaseModelOutputWithGates(BaseModelOutputWithPast):
    gates: tuple[Gates, ...] | None = None


@dataclass
class CausalLMOutputWithGates(CausalLMOutputWithPast):
    gates: tuple[Gates, ...] | None = None


class TokenRoles(nn.Module):
    """What a token's id alone says about its gates and the trace: the learned table and the configured roles."""

    roles: Tensor

    def __init__(self, config: TriCoreConfig) -> None:
        super().__init__()
        self.config, self.has_roles = config, config.has_roles
        shape = (config.vocab_size, 2 * config.num_heads)
        self.table = nn.Parameter(torch.empty(shape)) if config.use_token_gate_table else None
        self.register_buffer("roles", self._configured_roles().to(torch.get_default_device()), persistent=False)

    def _configured_roles(self) -> Tensor:
        roles = torch.zeros(self.config.vocab_size, len(ROLE_FIELDS), dtype=torch.bool, device="cpu")
        for column, name in enumerate(ROLE_FIELDS):
            roles[getattr(self.config, name), column] = True
        return roles

    def init_own_weights(self) -> None:
        if self.table is not None:
            init.zeros_(self.table)
        init.copy_(self.roles, self._configured_roles())

    def resize(self, vocab_size: int) -> None:
        """New tokens have no role and a zero row in the table."""
        padding = (0, 0, 0, vocab_size - len(self.roles))
        self.roles = functional.pad(self.roles, padding)
        if self.table is not None:
            self.table = nn.Parameter(functional.pad(self.table.detach(), padding), self.table.requires_grad)

    def forward(self, ids: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The bias of the write and trace gates' logits [B, T, H or 1, 2], and the events [B, T]."""
        if self.table is None:
            bias = torch.zeros(1, dtype=dtype, device=ids.device)
        else:
            bias = self.config.gate_gain * functional.embedding(ids, self.table).to(dtype).view(*ids.shape, -1, 2)
        if not self.has_roles:
            return bias, torch.zeros_like(ids, dtype=torch.uint8)
        roles = functional.embedding(ids, self.roles)
        penalty = torch.inf if self.config.role_penalty is None else self.config.role_penalty
        return torch.where(roles[..., None, :2], bias - penalty, bias), roles[..., 2].to(torch.uint8) * RESET_TRACE


class TriCorePreTrainedModel(PublishesItsFolder, PreTrainedModel):
    config: TriCoreConfig
    config_class = TriCoreConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["TriCoreBlock"]  # noqa: RUF012
    _skip_keys_device_placement = ["past_key_values", "cache"]  # noqa: RUF012
    # In bf16, σ(6.25) is already exactly 1.
    _keep_in_fp32_modules_strict = ["base_decay", "fast_decay", "fast_lr"]  # noqa: RUF012
    _is_stateful = True

    def __init__(self, config: TriCoreConfig) -> None:
        config.validate()  # overrides given to from_pretrained have skipped this
        super().__init__(config)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear):
            init_linear(module)
        elif isinstance(module, nn.Embedding):
            std = SMALL_INIT_STD if self.config.text_init else 1.0
            if self.config.orthogonal_init:
                init.copy_(module.weight, std * orthogonal(len(module.weight), module.weight))
            else:
                init.normal_(module.weight, std=std)
        elif isinstance(module, nn.LayerNorm):
            init.ones_(module.weight)
            init.zeros_(module.bias)
        elif isinstance(module, TriCoreBlock | TokenRoles | Lookback):
            module.init_own_weights()  # after its children, whose defaults it overrides

    def resize_token_embeddings(self, new_num_tokens: int | None = None, *args: Any, **kwargs: Any) -> nn.Embedding:
        highest = max(self.config.role_token_ids, default=-1)
        if new_num_tokens is not None and new_num_tokens <= highest:
            raise ValueError(f"A vocabulary of {new_num_tokens} ids would drop token {highest}, which has a role.")
        embeddings = super().resize_token_embeddings(new_num_tokens, *args, **kwargs)
        if (token_roles := self.base_model.token_roles) is not None:
            token_roles.resize(self.config.vocab_size)
        return embeddings


class TriCoreModel(TriCorePreTrainedModel):
    """The embedding, the blocks and the final norm."""

    _auto_class = "AutoModel"  # makes save_pretrained copy this file and those that it imports

    def __init__(self, config: TriCoreConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.token_roles = TokenRoles(config) if config.use_token_gate_table or config.has_roles else None
        self.layers = nn.ModuleList(TriCoreBlock(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.LayerNorm(config.hidden_size)
        self.gradient_checkpointing = False
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: TriCoreCache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        output_gates: bool = False,
        cache: TriCoreCache | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """
        Args:
            input_ids: [B, T].
            attention_mask: [B, T], or wider by the cached tokens. A 0 leaves the state as it was.
            position_ids: [B, T]. An unmasked 0 starts a new document, with a zero state. Other values mean nothing.
            past_key_values: A state to continue from, which is updated. `cache` is another name for it.
            inputs_embeds: [B, T, D], in place of the ids' embeddings.
            use_cache: Whether to return the state when none was given.
            output_hidden_states: Whether to return each block's input, and the normed output of the last.
            output_gates: Whether to return each block's `Gates`.
        """
        config = self.config
        cache = pick_cache(past_key_values, cache)
        hidden, gate_bias, events = self._embed(input_ids, inputs_embeds)
        hidden = functional.dropout(hidden, config.dropout, self.training)
        batch, length = events.shape
        if cache is not None:
            cache.check_fits(config, batch)
        elif config.use_cache if use_cache is None else use_cache:
            cache = TriCoreCache()
        events = mark_pads_and_starts(events, attention_mask, position_ids, 0 if cache is None else cache.seen_tokens)
        if output_hidden_states is None:
            output_hidden_states = config.output_hidden_states

        old_states = cache.states if cache is not None and cache.states else [(None, None, None)] * len(self.layers)
        new_states, block_inputs, all_gates = [], [], []
        for layer, state in zip(self.layers, old_states, strict=True):
            if output_hidden_states:
                block_inputs.append(hidden)
            hidden, h, fast, p, *gates = layer(hidden, *state, events, gate_bias)
            if cache is not None:
                new_states.append((h, fast, p))
            if output_gates:
                all_gates.append(Gates(*gates))
        hidden = self.norm(hidden)
        if cache is not None:
            cache.advance(new_states, length, input_ids, attention_mask)

        outputs: dict[str, Any] = {
            "last_hidden_state": hidden,
            CACHE_NAME: cache,
            "hidden_states": (*block_inputs, hidden) if output_hidden_states else None,
        }
        if output_gates:
            return BaseModelOutputWithGates(**outputs, gates=tuple(all_gates))
        return BaseModelOutputWithPast(**outputs)

    def _embed(self, ids: Tensor | None, embeddings: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor]:
        """The embeddings, the gates' bias and the events that the tokens themselves cause."""
        if ids is not None:
            check_token_ids(ids, self.config.vocab_size)
        if embeddings is not None:
            check_embeddings(embeddings, self.config.hidden_size)
            if ids is not None and ids.shape != embeddings.shape[:2]:
                raise ValueError(f"input_ids {list(ids.shape)} and inputs_embeds {list(embeddings.shape)} differ.")
        elif ids is None:
            raise ValueError("Pass input_ids or inputs_embeds.")
        else:
            embeddings = self.embed_tokens(ids)

        if self.token_roles is None:
            return embeddings, None, torch.zeros(embeddings.shape[:2], dtype=torch.uint8, device=embeddings.device)
        if ids is None:
            raise ValueError(
                "This model needs input_ids, for its token roles or its token gate table. Pass them beside "
                "inputs_embeds, or use a model without roles and with use_token_gate_table=False."
            )
        gate_bias, events = self.token_roles(ids, torch.promote_types(embeddings.dtype, torch.float32))
        return embeddings, gate_bias, events


class TriCoreForCausalLM(TriCorePreTrainedModel, TriCoreGenerationMixin):
    """TriCore with a language-model head."""

    _auto_class = "AutoModelForCausalLM"
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012

    def __init__(self, config: TriCoreConfig) -> None:
        super().__init__(config)
        self.model = TriCoreModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: TriCoreCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        output_gates: bool = False,
        logits_to_keep: int | Tensor = 0,
        cache: TriCoreCache | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """
        Args:
            labels: [B, T]. The logits at t are scored against labels[t + 1], unless that is -100.
            logits_to_keep: Return logits for only this many last positions (0 for all), or for these positions.
                `labels` are still scored at every position, without all their logits being held at once.

        The other arguments are those of `TriCoreModel.forward`.
        """
        if isinstance(logits_to_keep, int) and logits_to_keep < 0:
            raise ValueError(f"logits_to_keep must be at least 0, got {logits_to_keep}.")
        cache = pick_cache(past_key_values, cache)
        before = None if cache is None else (cache.states, cache.seen_tokens, cache.checksum)
        backbone = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            output_hidden_states=output_hidden_states,
            output_gates=output_gates,
            return_dict=True,
        )
        hidden = backbone.last_hidden_state
        try:
            kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
            logits, loss = self.lm_head(hidden[:, kept]), None
            if labels is not None:
                keeps_all = isinstance(logits_to_keep, int) and logits_to_keep == 0
                features, head = (logits, None) if keeps_all else (hidden, self.lm_head)
                loss = next_token_loss(self.loss_function, features, head, labels, self.config.vocab_size, **kwargs)
        except BaseException:
            # The logits are where memory runs out, and a retry must not read the same tokens twice.
            if cache is not None and before is not None:
                cache.states, cache.seen_tokens, cache.checksum = before
            raise

        outputs: dict[str, Any] = {
            "loss": loss,
            "logits": logits,
            CACHE_NAME: getattr(backbone, CACHE_NAME),
            "hidden_states": backbone.hidden_states,
        }
        if output_gates:
            return CausalLMOutputWithGates(**outputs, gates=backbone.gates)
        return CausalLMOutputWithPast(**outputs)


# With label smoothing, Trainer shifts the labels only for the classes named here. Others silently learn to copy.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[TriCoreConfig.model_type] = TriCoreForCausalLM.__name__


class TriCoreForSequenceClassification(TriCorePreTrainedModel):
    """TriCore with a linear head on each row's last unmasked token."""

    _auto_class = "AutoModelForSequenceClassification"
    _keys_to_ignore_on_load_unexpected = [r"^lm_head\."]  # noqa: RUF012
    # The loss is a mean over rows, so Trainer has to divide it by the number of accumulated batches itself.
    accepts_loss_kwargs = False

    def __init__(self, config: TriCoreConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.model = TriCoreModel(config)
        self.score = nn.Linear(config.hidden_size, config.num_labels, bias=False)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: TriCoreCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        cache: TriCoreCache | None = None,
        **kwargs: Any,
    ) -> SequenceClassifierOutputWithPast:
        """
        Args:
            labels: Class ids [B], or floats [B, num_labels] for regression and multi-label classification.
                `config.problem_type` says which. If it is None, the first labels decide it.

        The other arguments are those of `TriCoreModel.forward`.
        """
        backbone = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=pick_cache(past_key_values, cache),
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            output_hidden_states=output_hidden_states,
            return_dict=True,
        )
        logits = self.score(at_last_unmasked(backbone.last_hidden_state, attention_mask))
        return SequenceClassifierOutputWithPast(
            loss=None if labels is None else self.loss_function(labels, logits, self.config),
            logits=logits,
            hidden_states=backbone.hidden_states,
            **{CACHE_NAME: getattr(backbone, CACHE_NAME)},
        )
