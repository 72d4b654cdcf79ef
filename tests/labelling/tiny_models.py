"""Vision-language models with the real architectures, tiny and random, and a tokenizer made on the spot."""

import torch

from mmvto_fast.data.layout.captions import ANSWERS, QUESTIONS
from mmvto_fast.labelling.labeller import INSTRUCTION

RESOLUTION = (32, 16)
TEMPLATE = (
    "<s>{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{{ part.text or '<image>' }}{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = SIZES | {"image_size": 64, "patch_size": 8, "initializer_range": 0.2}


def word_tokenizer():
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.WordLevel(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    texts = ["user assistant : ;", INSTRUCTION, *QUESTIONS.values(), *map(" ".join, ANSWERS.values())]
    special = ["<unk>", "<s>", "</s>", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    tokenizer.train_from_iterator(texts, trainers.WordLevelTrainer(special_tokens=special, show_progress=False))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="<unk>", bos_token="<s>", eos_token="</s>", pad_token="</s>"
    )


def write_smolvlm(folder):
    import transformers

    tokenizer = word_tokenizer()
    pictures = transformers.Idefics3ImageProcessor(max_image_size={"longest_edge": 64})
    processor = transformers.Idefics3Processor(pictures, tokenizer, image_seq_len=16, chat_template=TEMPLATE)
    config = transformers.Idefics3Config(**_parts(tokenizer), scale_factor=2, pad_token_id=tokenizer.pad_token_id)
    return _write(folder, transformers.Idefics3ForConditionalGeneration, config, processor)


def write_llava(folder):
    import transformers

    tokenizer = word_tokenizer()
    pictures = transformers.CLIPImageProcessor(size={"shortest_edge": 64}, crop_size=64)
    processor = transformers.LlavaProcessor(
        pictures, tokenizer, 8, "default", chat_template=TEMPLATE, num_additional_image_tokens=1
    )
    config = transformers.LlavaConfig(**_parts(tokenizer), vision_feature_layer=-1)
    return _write(folder, transformers.LlavaForConditionalGeneration, config, processor)


def _parts(tokenizer):
    text = SIZES | {"model_type": "llama", "vocab_size": len(tokenizer), "initializer_range": 0.2}
    image_token = tokenizer.convert_tokens_to_ids("<image>")
    return {"vision_config": dict(VISION), "text_config": text, "image_token_id": image_token}


def _write(folder, architecture, config, processor):
    torch.manual_seed(0)
    architecture(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
