"""The pretrained models, through `transformers`. Each is a folder or a name on the hub, and loads at its first use.

Only safetensors are read, and no code from a model's folder is run.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor

from mmvto_fast.data.preprocess.framing import Box
from mmvto_fast.environment import default_device
from mmvto_fast.formats import shortened

# All under Apache 2.0. The variables also reach `sample` and `finetune`, which have no options for these.
SEGMENTER = os.environ.get("MMVTO_FAST_SEGMENTER", "facebook/sam2.1-hiera-tiny")
POSE_MODEL = os.environ.get("MMVTO_FAST_POSE_MODEL", "usyd-community/vitpose-base-simple")
EMBEDDER = os.environ.get("MMVTO_FAST_EMBEDDER", "facebook/dinov2-small")
CLASSIFIER = os.environ.get("MMVTO_FAST_CLASSIFIER", "HuggingFaceTB/SmolVLM-256M-Instruct")
INSTALL = "pip install 'mmvto_fast[transformers]'"
_LIBRARIES = ("transformers", "torchvision", "scipy")
_PROMPTABLE = ("sam2", "sam2_video")
# An object detector takes a garment on an invisible mannequin for a person, so a vision-language model is asked.
# Neither question alone leaves a margin on VITON-HD's training photos, and the sum of their log-odds does.
_QUESTIONS = "Is someone wearing the clothes in this photo?", "Is there a person in this image?"
_LAY_FLAT_BELOW, _WORN_ABOVE = -5.0, -2.5

Points = NDArray[np.float32]  # [count, 2], x and y in pixels


class ModelError(Exception):
    """A model is not installed or cannot be loaded, which is no photo's fault."""


class Candidate(NamedTuple):
    logits: Tensor  # [h, w] over the whole photo, at the segmenter's own size
    score: float  # the IoU that the segmenter expects of it


def are_installed() -> bool:
    return all(map(find_spec, _LIBRARIES))


@dataclass(frozen=True)
class Models:
    """`segmenter` is SAM 2, or a clothes parser: any semantic segmentation model whose labels name garments."""

    segmenter: str = SEGMENTER
    pose_model: str = POSE_MODEL
    embedder: str = EMBEDDER
    classifier: str = CLASSIFIER

    @property
    def is_promptable(self) -> bool:
        return _config(self.segmenter, "segmenter").model_type in _PROMPTABLE

    def prompter(self, picture: Image.Image) -> Prompter:
        """A clothes parser takes no prompts, so the default segmenter does what it cannot."""
        network, processor = _load(self.segmenter if self.is_promptable else SEGMENTER, "segmenter", "Sam2Model")
        with torch.no_grad():
            return Prompter(network, network.get_image_embeddings(_pixels(processor, picture)), picture.size)

    @torch.no_grad()
    def parse(self, picture: Image.Image) -> tuple[NDArray[np.int64], dict[int, str]]:
        """A clothes parser's label at each pixel, and the labels' names."""
        network, processor = _load(self.segmenter, "segmenter", "AutoModelForSemanticSegmentation")
        logits = network(pixel_values=_pixels(processor, picture)).logits
        size = np.array(picture.size[::-1]) * min(1, 1024 / max(picture.size))  # bounds the memory of a large photo
        labels = F.interpolate(logits, size.round().astype(int).tolist(), mode="bilinear").argmax(1, keepdim=True)
        return F.interpolate(labels.float(), picture.size[::-1])[0, 0].long().cpu().numpy(), network.config.id2label

    @torch.no_grad()
    def shows_person(self, picture: Image.Image) -> bool | None:
        """None if it cannot tell."""
        network, _ = _load(self.classifier, "classifier", "AutoModelForImageTextToText")
        processor, log_odds = _processor(self.classifier), 0.0
        yes, no = (processor.tokenizer.encode(word, add_special_tokens=False)[0] for word in (" Yes", " No"))
        for question in _QUESTIONS:
            content = [{"type": "image"}, {"type": "text", "text": f"{question} Answer Yes or No."}]
            text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
            inputs = processor(text=text, images=[picture], do_image_splitting=False, return_tensors="pt")
            logits = network(**inputs.to(network.device), logits_to_keep=1).logits[0, -1]
            log_odds += (logits[yes] - logits[no]).item()
        return None if _LAY_FLAT_BELOW <= log_odds <= _WORN_ABOVE else log_odds > _WORN_ABOVE

    @torch.no_grad()
    def coco_points(self, picture: Image.Image, person: Box) -> NDArray[np.float32]:
        """COCO's 17 points as x, y and confidence."""
        network, processor = _load(self.pose_model, "pose model", "VitPoseForPoseEstimation")
        boxes = [[[*person[:2], *person.size]]]
        pixels = _pixels(processor, picture, boxes=boxes)
        # The models with several experts must be told to use COCO's.
        is_mixed = getattr(network.config.backbone_config, "num_experts", 1) > 1
        outputs = network(pixels, **{"dataset_index": pixels.new_zeros(1, dtype=torch.int64)} if is_mixed else {})
        [[found]] = processor.post_process_pose_estimation(outputs, boxes=boxes)
        if len(found["scores"]) != 17:
            raise ModelError(f"{self.pose_model} must give COCO's 17 points, and gives {len(found['scores'])}")
        return torch.cat([found["keypoints"], found["scores"][:, None]], 1).float().numpy()

    @torch.no_grad()
    def patch_features(self, pixels: Image.Image) -> Tensor:
        """[side, side, D], for a square picture that is framed already."""
        network, processor = _load(self.embedder, "embedder", "AutoModel")
        tokens = network(_pixels(processor, pixels, do_resize=False, do_center_crop=False)).last_hidden_state[0].cpu()
        side = pixels.width // network.config.patch_size
        return tokens[-side * side :].unflatten(0, (side, side))


class Prompter(NamedTuple):
    """One photo, encoded once for any number of prompts."""

    network: Any
    embeddings: list[Tensor]
    size: tuple[int, int]

    @torch.no_grad()
    def candidates(self, on: Points, off: Sequence[Any] = (), box: Box | None = None) -> list[Candidate]:
        """Three masks that hold the points `on`, and not those `off`."""
        scale = self.network.config.prompt_encoder_config.image_size / np.array(self.size)
        prompt, tensor = {}, functools.partial(torch.tensor, device=self.network.device)
        if len(on):
            prompt["input_points"] = tensor(np.array([*on, *off]) * scale).float()[None, None]
            prompt["input_labels"] = tensor([1] * len(on) + [0] * len(off))[None, None]
        if box is not None:
            prompt["input_boxes"] = tensor(np.array(box) * np.tile(scale, 2)).float()[None, None]
        outputs = self.network(image_embeddings=self.embeddings, **prompt, multimask_output=True)
        return list(map(Candidate, outputs.pred_masks[0, 0].cpu(), outputs.iou_scores[0, 0].tolist()))


def _pixels(processor: Any, picture: Image.Image, **options: Any) -> Tensor:
    return processor(picture, return_tensors="pt", **options)["pixel_values"].to(default_device())


@functools.cache
def _config(name: str, role: str) -> Any:
    return _from_pretrained("AutoConfig", name, role)


@functools.cache
def _processor(name: str) -> Any:
    return _from_pretrained("AutoProcessor", name, "classifier")


@functools.cache
def _load(name: str, role: str, kind: str) -> tuple[Any, Any]:
    options = {"use_safetensors": True, "dtype": torch.float32, "output_loading_info": True}
    network, loading = _from_pretrained(kind, name, role, **options)
    if loading["missing_keys"]:  # these have just been given random values
        raise ModelError(f"cannot use {name} as the {role}: its weights lack {min(loading['missing_keys'])}")
    return network.to(default_device()).eval(), _from_pretrained("AutoImageProcessor", name, role)


def _from_pretrained(kind: str, name: str, role: str, **options: Any) -> Any:
    if not are_installed():
        raise ModelError(f"plain photos need {', '.join(_LIBRARIES)} for a {role}: {INSTALL}")
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # such as that SAM 2's checkpoint also has its video parts
    try:
        return getattr(transformers, kind).from_pretrained(os.path.expanduser(name), trust_remote_code=False, **options)
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        hint = "; keypoints beside a photo, as NAME_keypoints.json, take its place" if role == "pose model" else ""
        raise ModelError(f"cannot load the {role} {name}: {shortened(str(error), 300)}{hint}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
