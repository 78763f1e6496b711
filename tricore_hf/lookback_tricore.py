"""Lets a block use the summary as it stood before each token. This is no part of bedrock-tricore's architecture."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import initialization as init

from .configuration_tricore import TriCoreConfig
from .ops_tricore import START


class Lookback(nn.Module):
    """Does the work of other recurrent models' short convolution, without their extra state: the old h is at hand."""

    def __init__(self, config: TriCoreConfig) -> None:
        super().__init__()
        self.delay = nn.Parameter(torch.empty(config.hidden_size))
        self.address_mix = nn.Parameter(torch.empty(config.hidden_size))
        self.gate_proj = nn.Linear(config.hidden_size, 2 * config.num_heads, bias=False)
        self.init_own_weights()

    @torch.no_grad()
    def init_own_weights(self) -> None:
        # The newest token dominates h. Delayed channels give the readout the earlier ones apart from it.
        init.copy_(self.delay, torch.arange(len(self.delay)) % 2 == 0)
        init.ones_(self.address_mix)
        init.zeros_(self.gate_proj.weight)

    def forward(self, u: Tensor, summary: Tensor, first: Tensor, events: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """
        Args:
            u: The block's normed input [B, T, D].
            summary: h after each token [B, T, D].
            first: h before the first token [B, D].
            events: As in `ops_tricore`. A pad repeats h, so only the document starts matter here.

        Returns:
            What the readout starts from and what the addresses are made of, each [B, T, D], and an offset for the
            logits of the write and trace gates [B, T, H, 2].
        """
        before = torch.cat([first[:, None], summary[:, :-1]], 1) * ((events & START) == 0)[..., None]
        context = functional.layer_norm(before, before.shape[-1:]).to(u.dtype)
        return (
            summary.lerp(before, self.delay.to(summary.dtype)),
            torch.addcmul(u, self.address_mix, context),
            self.gate_proj(context).unflatten(-1, (-1, 2)),
        )
