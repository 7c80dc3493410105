"""Tiny random CLIP and SigLIP models of `transformers`, whose tokens are single characters."""

import string

import torch

SPECIAL_TOKENS = ["<|startoftext|>", "<|endoftext|>"]
CONTEXT_LENGTH = 64  # the pipeline pads SigLIP's prompts to this length
TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}


def create_tiny_clip(family="CLIP"):
    """Return the model and its processor. `family` is "CLIP" or "Siglip"."""
    import transformers

    characters = string.ascii_lowercase + string.digits + ".,'-"
    tokens = [*characters, *(f"{character}</w>" for character in characters), *SPECIAL_TOKENS]
    tokenizer = transformers.CLIPTokenizer(
        vocab={token: index for index, token in enumerate(tokens)}, merges=[]
    )
    text = TOWER | {"vocab_size": len(tokens), "max_position_embeddings": CONTEXT_LENGTH}
    text |= {
        "bos_token_id": len(tokens) - 2,
        "eos_token_id": len(tokens) - 1,
        "pad_token_id": len(tokens) - 1,
    }
    config = getattr(transformers, f"{family}Config")(
        text_config=text, vision_config=TOWER | {"image_size": 32, "patch_size": 8}, projection_dim=16
    )
    torch.manual_seed(0)
    model = getattr(transformers, f"{family}Model")(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
        model.logit_scale.fill_(3)
    if family == "CLIP":
        image_processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    else:
        image_processor = transformers.SiglipImageProcessor(size={"height": 32, "width": 32})
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = [
            "input_ids"
        ]  # as SigLIP's
    return model, getattr(transformers, f"{family}Processor")(
        image_processor=image_processor, tokenizer=tokenizer
    )


def save_tiny_clip(directory, family="CLIP"):
    for component in create_tiny_clip(family):
        component.save_pretrained(directory)
    return directory
