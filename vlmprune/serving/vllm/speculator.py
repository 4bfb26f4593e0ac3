"""Drafting tokens from each request's predicted text. vLLM verifies them, so they never change an answer."""

from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from vllm.logger import init_logger
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from vlmprune.devices import upload
from vlmprune.engine.drafting.drafter import Drafter
from vlmprune.engine.drafting.predictions import drafters_for, read_predictions
from vlmprune.errors import InputError

logger = init_logger("vllm.vlmprune")


class PredictionSpeculator(BaseSpeculator):
    """Drafts depend only on the tokens, so all tensor-parallel ranks make the same ones."""

    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        self._device, self._states = device, req_states
        self._width = vllm_config.speculative_config.num_speculative_tokens
        self._tokenizer = cached_tokenizer_from_config(vllm_config.model_config)
        self._vocabulary_size = vllm_config.model_config.get_vocab_size()
        self._drafters: dict[int, Drafter] = {}  # by the request's slot in `req_states`

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """Drafting runs on the CPU, and has no CUDA graph."""

    def capture(self) -> None:
        """There is no graph to capture."""

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        given = (new_req_data.sampling_params.extra_args or {}).get("prediction")
        try:
            predictions = read_predictions(given, 1, self._vocabulary_size, self._tokenizer is not None)
        except InputError as error:  # raising it here would stop the engine for every client
            logger.warning("vlmprune ignores the prediction of request %s: %s", new_req_data.req_id, error)
            predictions = [None]
        (self._drafters[req_index],) = drafters_for(predictions, self._tokenizer)
        for token in new_req_data.prefill_token_ids[new_req_data.prompt_len :]:  # if it was preempted
            self._drafters[req_index].observe(token)

    def propose(
        self,
        input_batch: Any,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Tensor,
        aux_hidden_states: Any,
        num_sampled: Tensor,
        *_: Any,
        dummy_run: bool = False,
        **__: Any,
    ) -> Tensor:
        # vLLM embeds and verifies the full width, so a shorter draft is padded with a real token.
        drafts = torch.zeros(input_batch.num_reqs, self._width, dtype=torch.long)
        for row, (slot, tokens) in enumerate([] if dummy_run else self._sampled(input_batch, num_sampled)):
            if not tokens:  # its prompt is still being read
                continue
            for token in tokens:
                self._drafters[slot].observe(token)
            guessed, _chances = self._drafters[slot].draft((), self._width)
            # A tokenizer may have tokens that the model has no embedding for.
            guessed = list(takewhile(lambda token: token < self._vocabulary_size, guessed))
            drafts[row, : len(guessed)] = torch.tensor(guessed)
        return upload(drafts, self._device)

    def _sampled(self, batch: Any, counts: Tensor) -> list[tuple[int, list[int]]]:
        """Each request's slot and the tokens that this step added to it, in one read from the device."""
        slots = batch.idx_mapping[: batch.num_reqs, None].long()
        columns = self._states.total_len.gpu[slots] + torch.arange(-self._width - 1, 0, device=self._device)
        latest = self._states.all_token_ids.gpu[slots, columns.clamp(min=0)]
        rows = torch.cat([slots, counts[: len(slots), None], latest], dim=1).tolist()
        return [(slot, tokens[len(tokens) - count :]) for slot, count, *tokens in rows]
