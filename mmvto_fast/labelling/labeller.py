"""A vision-language model that captions a photo with its layout."""

from __future__ import annotations

import math
from collections.abc import Sequence
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mmvto_fast.data.layout.questions import Layout
from mmvto_fast.labelling.caption_tree import CaptionTree
from mmvto_fast.labelling.feature_cache import CACHEABLE_MODELS, FeatureCache

PREDICTION_BATCH = 32  # decoding reads all the weights for each token, so small batches waste time
MAX_BATCH, MAX_SIDE = 1024, 4096
INSTRUCTION = "Describe the garment layout."
_REQUEST = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": INSTRUCTION}]}


class Labeller:
    """A decoder-only `transformers` model and its processor. Photos must be at `resolution`, (height, width).

    `name` is what marks the labels that it writes.
    """

    def __init__(self, model: Any, processor: Any, name: str, resolution: tuple[int, int]) -> None:
        self.model, self.processor, self.name, self.resolution = model, processor, name, resolution
        if hasattr(processor.image_processor, "max_image_size"):
            _use_one_tile(processor, model.config, max(resolution))
        self._prompt = processor.apply_chat_template([_REQUEST], add_generation_prompt=True, tokenize=False)
        self._tree = CaptionTree(self._tokenize_reply)
        self._cache: FeatureCache | None = None

    def remember_photos(self) -> None:
        """From now on, pass each photo through the vision tower only once, if the architecture allows."""
        if self.model.config.model_type in CACHEABLE_MODELS:
            self._cache = self._cache or FeatureCache()

    @torch.no_grad()
    def predict(self, photos: Sequence[Image.Image], known: Sequence[Layout] | None = None) -> list[Layout]:
        """For each photo a complete, consistent layout that keeps the `known` answers, by greedy decoding."""
        answers = known or [Layout()] * len(photos)
        inputs = self._encode(photos)
        start, end_token = inputs["input_ids"].shape[1], self.processor.tokenizer.eos_token_id

        def allowed(row: int, tokens: Tensor) -> list[int]:
            return self._tree.next_tokens(tokens[start:].tolist(), answers[row]) or [end_token]

        tokens = self.model.eval().generate(
            **inputs,
            prefix_allowed_tokens_fn=allowed,
            max_new_tokens=max(map(self._tree.longest, answers)),
            pad_token_id=end_token,
            use_cache=True,
            # Whatever the model's own defaults for chat are: the answers repeat each other, and must not be drawn.
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            no_repeat_ngram_size=0,
        )
        return [self._tree.layout_of(row) for row in tokens[:, start:].tolist()]

    def losses(self, photos: Sequence[Image.Image], labels: Sequence[Layout], rng: Random) -> Tensor:
        """Each label's negative log-likelihood, with every token normalised over those that `predict` allows there.

        So no step is spent on learning to recite the questions, and an unknown answer adds nothing.
        """
        captions, forks = zip(*(self._tree.lesson(label, rng) for label in labels), strict=True)
        inputs = self._encode(photos)
        last_of_prompt = inputs["input_ids"].shape[1] - 1
        positions = sorted({fork.position for row in forks for fork in row})
        kept = torch.tensor(positions, device=self.model.device) + last_of_prompt
        logits = self.model.train()(**self._followed_by(inputs, captions), logits_to_keep=kept, use_cache=False).logits
        losses = logits.new_zeros(len(labels), dtype=torch.float32)
        for row, its_forks in enumerate(forks):
            for position, allowed, right in its_forks:
                scores = logits[row, positions.index(position), allowed].float()
                losses[row] += scores.logsumexp(0) - scores[list(map(allowed.index, right))].logsumexp(0)
        return losses

    def _tokenize_reply(self, caption: str) -> list[int]:
        """The chat template decides what stands between prompt and reply, such as a space."""
        reply = {"role": "assistant", "content": [{"type": "text", "text": caption}]}
        dialogue = self.processor.apply_chat_template([_REQUEST, reply], tokenize=False)
        text = dialogue.removeprefix(self._prompt) if dialogue.startswith(self._prompt) else caption
        return self.processor.tokenizer.encode(text, add_special_tokens=False)

    def _encode(self, photos: Sequence[Image.Image]) -> dict[str, Any]:
        """Photos of one size give prompts of one length, so nothing is padded."""
        first_token = self.processor.tokenizer.bos_token
        inputs = self.processor(
            images=[[photo] for photo in photos],
            text=[self._prompt] * len(photos),
            add_special_tokens=not (first_token and self._prompt.startswith(first_token)),
            return_tensors="pt",
        )
        inputs = dict(inputs.to(self.model.device, self.model.dtype))  # casts only the floating-point tensors
        return self._cache.swap_in(self.model, photos, inputs) if self._cache else inputs

    def _followed_by(self, inputs: dict[str, Any], captions: Sequence[Sequence[int]]) -> dict[str, Any]:
        """Padding comes last, where causal attention hides it from every token that counts."""
        end_token = self.processor.tokenizer.eos_token_id
        tokens = pad_sequence([torch.tensor(row) for row in captions], batch_first=True, padding_value=end_token)
        fills = {"attention_mask": 1, "token_type_ids": 0, "mm_token_type_ids": 0}  # type 0 is text
        longer = {key: F.pad(inputs[key], (0, tokens.shape[1]), value=fills[key]) for key in fills if key in inputs}
        return inputs | longer | {"input_ids": torch.cat([inputs["input_ids"], tokens.to(self.model.device)], 1)}


def _use_one_tile(processor: Any, config: Any, longest_side: int) -> None:
    """SmolVLM and Idefics3 would enlarge a photo of any size to 2,048 pixels and encode it as up to 17 tiles."""
    pixels_a_token = config.vision_config.patch_size * config.scale_factor
    tokens_a_side = math.ceil(min(longest_side, config.vision_config.image_size) / pixels_a_token)
    processor.image_seq_len = tokens_a_side**2
    processor.image_processor.max_image_size = {"longest_edge": tokens_a_side * pixels_a_token}
    processor.image_processor.do_image_splitting = False
    processor.image_processor.do_resize = False  # the photo is still scaled to the tile
