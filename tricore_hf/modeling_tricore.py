"""TriCore for Transformers. The architecture comes from the bedrock-tricore package."""

import re
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers import initialization as init
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.integrations.fsdp import is_fsdp_managed_module
from transformers.modeling_outputs import (
    BaseModelOutputWithPast,
    CausalLMOutputWithPast,
    SequenceClassifierOutputWithPast,
    TokenClassifierOutput,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import can_return_tuple

from .block_tricore import SMALL_INIT_STD, Gates, Lookback, TriCoreBlock, init_linear, orthogonal
from .cache_tricore import TriCoreCache
from .configuration_tricore import ROLE_FIELDS, TriCoreConfig
from .decoding_tricore import replayed_logits
from .digest_tricore import weights_digest
from .generation_tricore import TriCoreGenerationMixin
from .inputs_tricore import (
    CACHE_NAME,
    check_embeddings,
    check_positions,
    check_token_ids,
    check_token_shape,
    mark_pads_and_starts,
    pick_cache,
    pieces,
    repeated_at_pads,
    unmasked_positions,
)
from .linear_tricore import project
from .loss_tricore import IGNORED_LABEL, loss_in_chunks, next_token_targets, penalty_weights, weighted_writes
from .ops_tricore import RESET_TRACE
from .publishing_tricore import PublishesItsFolder


@dataclass
class BaseModelOutputWithGates(BaseModelOutputWithPast):
    gates: tuple[Gates, ...] | None = None


@dataclass
class CausalLMOutputWithGates(CausalLMOutputWithPast):
    gates: tuple[Gates, ...] | None = None


@dataclass
class TokenClassifierOutputWithPast(TokenClassifierOutput):
    past_key_values: TriCoreCache | None = None

    @property
    def cache(self) -> TriCoreCache | None:
        return self.past_key_values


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


def _can_be_quantised(name: str, layer: nn.Linear) -> bool:
    """The gates are tiny, and bitsandbytes' CPU kernels take only whole blocks of 32 outputs by 64 inputs."""
    return not re.search("gate|router", name) and layer.out_features % 32 == 0 and layer.in_features % 64 == 0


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

    def post_init(self) -> None:
        if getattr(self.config, "quantization_config", None) is not None:
            # Quantisers skip the modules listed here, which `_get_dtype_plan` keeps from becoming fp32 beside fp16.
            self._keep_in_fp32_modules = [
                name for name, x in self.named_modules() if isinstance(x, nn.Linear) and not _can_be_quantised(name, x)
            ]
        super().post_init()

    def _get_dtype_plan(self, dtype: torch.dtype) -> dict[str, torch.dtype]:
        return {name: x for name, x in super()._get_dtype_plan(dtype).items() if name not in self._keep_in_fp32_modules}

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

    @property
    def _penalises_writes(self) -> bool:
        """Like dropout, the penalty is left out in eval mode, so that a held-out loss is the labels' alone."""
        return self.training and self.config.write_penalty > 0

    def _write_penalty(self, gates: tuple[Gates, ...], weights: Tensor, count: Tensor | int) -> Tensor:
        weights = weights.to(gates[-1].write.device)
        return self.config.write_penalty * weighted_writes([x.write for x in gates], weights, count)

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
        self.layers = nn.ModuleList(TriCoreBlock(config, i) for i in range(config.num_hidden_layers))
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
            attention_mask: [B, T], or wider by the cached tokens. A 0 leaves the state and the output as they were.
            position_ids: [B, T]. An unmasked 0 starts a new document, with a zero state. Other values mean nothing.
            past_key_values: A state to continue from, which is updated. `cache` is another name for it.
            inputs_embeds: [B, T, D], in place of the ids' embeddings.
            use_cache: Whether to return the state when none was given.
            output_hidden_states: Whether to return each block's input, and the normed output of the last.
            output_gates: Whether to return each block's `Gates`.
        """
        config = self.config
        cache = pick_cache(past_key_values, cache)
        (batch, length), unmasked = self.check_inputs(input_ids, inputs_embeds, attention_mask, position_ids, cache)
        if cache is None and (config.use_cache if use_cache is None else use_cache):
            cache = TriCoreCache()
        if cache is not None:
            cache.check_fits(config, batch)
            cache.bind(self)
        hidden, gate_bias, events = self._embed(input_ids, inputs_embeds, unmasked)
        hidden = functional.dropout(hidden, config.dropout) if self.training else hidden
        events = mark_pads_and_starts(events, unmasked, position_ids)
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
        if unmasked is not None:
            hidden = repeated_at_pads(hidden, unmasked, None if cache is None else cache.last_output)
        if cache is not None:
            last = hidden.select(1, -1)  # as a view, it would keep every position's output in memory
            cache.advance(new_states, length, input_ids, unmasked, last if length == 1 else last.clone())

        outputs: dict[str, Any] = {
            "last_hidden_state": hidden,
            CACHE_NAME: cache,
            "hidden_states": (*block_inputs, hidden) if output_hidden_states else None,
        }
        if output_gates:
            return BaseModelOutputWithGates(**outputs, gates=tuple(all_gates))
        return BaseModelOutputWithPast(**outputs)

    @torch.compiler.assume_constant_result  # a compiled model checks a state while it is traced
    def digest_for_states(self) -> str:
        """Of the values as bf16, so that a state can move between a model and its bf16 cast."""
        return weights_digest(self, torch.bfloat16)

    def check_inputs(
        self,
        ids: Tensor | None,
        embeddings: Tensor | None,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        cache: TriCoreCache | None,
    ) -> tuple[torch.Size, Tensor | None]:
        """The input's shape [B, T], and which of its positions are not pads, if any may be."""
        if ids is not None:
            check_token_shape(ids)
        if embeddings is not None:
            check_embeddings(embeddings, self.config.hidden_size)
            if ids is not None and ids.shape != embeddings.shape[:2]:
                raise ValueError(f"input_ids {list(ids.shape)} and inputs_embeds {list(embeddings.shape)} differ.")
        inputs = embeddings if ids is None else ids
        if inputs is None:
            raise ValueError("Pass input_ids or inputs_embeds.")
        check_positions(position_ids, *inputs.shape[:2])
        unmasked = unmasked_positions(attention_mask, inputs, 0 if cache is None else cache.seen_tokens)
        if cache is not None and cache.filler is not None:
            cache.check_fits(self.config, len(inputs))
            unmasked = cache.without_filler(ids, unmasked)
        return inputs.shape[:2], unmasked

    def _embed(
        self, ids: Tensor | None, embeddings: Tensor | None, unmasked: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """The embeddings, the gates' bias and the events that the tokens themselves cause. A pad may hold anything."""
        if ids is not None:
            ids = ids if unmasked is None else ids * unmasked
            check_token_ids(ids, self.config.vocab_size)
        if embeddings is None:
            embeddings = self.embed_tokens(ids)
        elif unmasked is not None:
            embeddings = torch.where(unmasked.to(embeddings.device)[..., None], embeddings, 0)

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
            labels: [B, T]. Each is predicted from the unmasked token before it in its document, unless it is -100 or
                masked itself.
            logits_to_keep: Return logits for only this many last positions (0 for all), or for these positions.
                Labels are still scored at every position, without all their logits being held at once. With 1, and
                without gradients, a long input is read in pieces.
            shift_labels: [B, T], in place of `labels`. The logits at an unmasked t are scored against shift_labels[t].
            write_weights: [B, T], for a piece of longer rows: its columns of the whole rows' `penalty_weights`.
            is_plain_step: From `generate`, for one generated token a row, of which it needs only the logits.

        The other arguments are those of `TriCoreModel.forward`.
        """
        if isinstance(logits_to_keep, int) and logits_to_keep < 0:
            raise ValueError(f"logits_to_keep must be at least 0, got {logits_to_keep}.")
        cache = pick_cache(past_key_values, cache)
        is_step = kwargs.pop("is_plain_step", False) and input_ids is not None
        if is_step and (logits := replayed_logits(self, cast(Tensor, input_ids), cache, attention_mask)) is not None:
            return CausalLMOutputWithPast(logits=logits[:, None], **{CACHE_NAME: cache})
        inputs = {"input_ids": input_ids, "inputs_embeds": inputs_embeds, "position_ids": position_ids}
        # Not a named parameter, or Trainer would evaluate the loss only on batches that have both kinds of labels.
        shift_labels, write_weights = kwargs.pop("shift_labels", None), kwargs.pop("write_weights", None)
        has_labels = labels is not None or shift_labels is not None
        if has_labels:
            shape, unmasked = self.model.check_inputs(input_ids, inputs_embeds, attention_mask, position_ids, cache)
            vocab_size = self.config.vocab_size
            targets, count = next_token_targets(
                shape, vocab_size, labels, shift_labels, unmasked, position_ids, **kwargs
            )
        in_pieces = (
            self._should_split(inputs_embeds if input_ids is None else input_ids)
            and isinstance(logits_to_keep, int)
            and logits_to_keep == 1
            and not (has_labels or output_gates or output_hidden_states or self.config.output_hidden_states)
        )

        before = None if cache is None else cache.snapshot()
        try:
            if in_pieces:
                backbone = self._read_in_pieces(inputs, attention_mask, cache, use_cache)
            else:
                backbone = self.model(
                    **inputs,
                    attention_mask=attention_mask,
                    past_key_values=cache,
                    use_cache=use_cache,
                    output_hidden_states=output_hidden_states,
                    output_gates=output_gates or (has_labels and self._penalises_writes),
                    return_dict=True,
                )
            hidden = backbone.last_hidden_state
            kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
            keeps_all = isinstance(logits_to_keep, int) and logits_to_keep in (0, hidden.shape[1])
            logits, loss = project(self.lm_head, hidden if keeps_all else hidden[:, kept]), None
            if has_labels:
                features, head = (logits, None) if keeps_all else (hidden, self.lm_head)
                loss = loss_in_chunks(count, self.loss_function, features, head, targets, vocab_size, **kwargs)
            if loss is not None and self._penalises_writes:
                if write_weights is None:
                    is_labelled = targets != kwargs.get("ignore_index", IGNORED_LABEL)
                    write_weights = penalty_weights(is_labelled, unmasked, position_ids)
                loss = loss + self._write_penalty(backbone.gates, write_weights, count).to(loss.device)
        except BaseException:
            # The logits are where memory runs out, and a retry must not read the same tokens twice.
            if cache is not None and before is not None:
                cache.restore(before)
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

    def _should_split(self, inputs: Any) -> bool:
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or not isinstance(inputs, Tensor):
            return False
        if inputs.ndim < 2 or inputs.shape[1] == 1 or not inputs.numel():
            return False
        # Processes that share sharded weights must make the same calls, whatever their inputs' lengths.
        is_sharded = is_fsdp_managed_module(self.model.layers[0]) or is_deepspeed_zero3_enabled()
        return not is_sharded and len(pieces(len(inputs), inputs.shape[1], inputs.device)) > 1

    def _read_in_pieces(
        self, inputs: dict[str, Any], attention_mask: Tensor | None, cache: TriCoreCache | None, use_cache: bool | None
    ) -> BaseModelOutputWithPast:
        """The backbone's output for the last piece."""
        ids, embeddings = inputs["input_ids"], inputs["inputs_embeds"]
        shape, unmasked = self.model.check_inputs(ids, embeddings, attention_mask, inputs["position_ids"], cache)
        inputs = inputs | {"attention_mask": unmasked}
        returns_cache = cache is not None or (self.config.use_cache if use_cache is None else use_cache)
        cache = TriCoreCache() if cache is None else cache
        for span in pieces(shape[0], shape[1], (embeddings if ids is None else ids).device):
            piece = {name: x[:, span] for name, x in inputs.items() if x is not None}
            output = self.model(**piece, past_key_values=cache, output_hidden_states=False, return_dict=True)
        return output if returns_cache else BaseModelOutputWithPast(output.last_hidden_state)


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
        cache, is_penalised = pick_cache(past_key_values, cache), labels is not None and self._penalises_writes
        if is_penalised:
            shape, unmasked = self.model.check_inputs(input_ids, inputs_embeds, attention_mask, position_ids, cache)
        backbone = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            output_hidden_states=output_hidden_states,
            output_gates=is_penalised,
            return_dict=True,
        )
        logits = self.score(backbone.last_hidden_state[:, -1])
        loss = None if labels is None else self.loss_function(labels, logits, self.config)
        if is_penalised and loss is not None:
            is_last = (torch.arange(shape[1], device=logits.device) == shape[1] - 1).expand(shape)
            weights = penalty_weights(is_last, unmasked, position_ids)
            loss = loss + self._write_penalty(backbone.gates, weights, shape[0]).to(logits.device)
        return SequenceClassifierOutputWithPast(
            loss=loss,
            logits=logits,
            hidden_states=backbone.hidden_states,
            **{CACHE_NAME: getattr(backbone, CACHE_NAME)},
        )


class TriCoreForTokenClassification(TriCorePreTrainedModel):
    """TriCore with a linear head at every token, which sees that token and those before it."""

    _auto_class = "AutoModelForTokenClassification"
    _keys_to_ignore_on_load_unexpected = [r"^lm_head\."]  # noqa: RUF012

    def __init__(self, config: TriCoreConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.model = TriCoreModel(config)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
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
    ) -> TokenClassifierOutputWithPast:
        """
        Args:
            labels: Class ids [B, T]. Those that are -100 or masked are left out of the loss.

        The other arguments are those of `TriCoreModel.forward`.
        """
        cache, is_penalised = pick_cache(past_key_values, cache), labels is not None and self._penalises_writes
        if labels is not None:
            shape, unmasked = self.model.check_inputs(input_ids, inputs_embeds, attention_mask, position_ids, cache)
            # Each label belongs to its own position, as shifted labels do.
            targets, count = next_token_targets(shape, self.num_labels, None, labels, unmasked, position_ids, **kwargs)
        backbone = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            output_hidden_states=output_hidden_states,
            output_gates=is_penalised,
            return_dict=True,
        )
        logits, loss = self.classifier(backbone.last_hidden_state), None
        if labels is not None:
            divisor = count + (count == 0)
            loss = self.loss_function(logits, targets.contiguous(), self.config, num_items_in_batch=divisor)
        if is_penalised and loss is not None:
            weights = penalty_weights(targets != IGNORED_LABEL, unmasked, position_ids)
            loss = loss + self._write_penalty(backbone.gates, weights, count).to(logits.device)
        return TokenClassifierOutputWithPast(
            loss=loss,
            logits=logits,
            hidden_states=backbone.hidden_states,
            past_key_values=getattr(backbone, CACHE_NAME),
        )
