"""A small model, with inputs, for each family of Transformers that has deformable attention."""

import torch
import transformers

DECODER = {"decoder_layers": 2, "decoder_ffn_dim": 16, "num_queries": 6}
DETR = DECODER | {"d_model": 32, "encoder_layers": 1, "encoder_ffn_dim": 16}
REAL_TIME = DETR | {
    "encoder_in_channels": [16, 16, 32],
    "encoder_hidden_dim": 32,
    "decoder_in_channels": [32, 32, 32],
    "num_denoising": 0,
}
MASKS = {"encoder_layers": 1, "decoder_layers": 2, "encoder_feedforward_dim": 16, "dim_feedforward": 16}
TEXT = {"vocab_size": 2000, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "out_indices": [1, 2]}


def resnet(*stages):
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 32], "depths": [1] * 4}
    return transformers.ResNetConfig(**sizes, layer_type="basic", out_indices=list(stages))


def swin(*stages):
    sizes = {"embed_dim": 8, "depths": [1] * 4, "num_heads": [1] * 4, "window_size": 2}
    return transformers.SwinConfig(**sizes, out_indices=list(stages))


def real_time(**options):
    return REAL_TIME | {"backbone_config": resnet(2, 3, 4)} | options


def grounded():
    return DETR | {"backbone_config": swin(2, 3, 4), "text_config": TEXT | {"model_type": "bert"}}


def on_a_vit(**backbone):
    windows = {"image_size": 64, "patch_size": 8, "num_windows": 4}
    return DECODER | {"d_model": 32, "group_detr": 1, "backbone_config": VIT | windows | backbone}


# For each model type, the options of its config.
OPTIONS = {
    "deformable_detr": lambda: DETR | {"backbone_config": resnet(2, 3, 4)},
    "grounding_dino": grounded,
    "mm_grounding_dino": grounded,
    "omdet_turbo": lambda: {
        "backbone_config": swin(2, 3, 4),
        "text_config": TEXT | {"model_type": "clip_text_model", "bos_token_id": 0, "eos_token_id": 2},
        **dict.fromkeys(["text_projection_in_dim", "text_projection_out_dim", "class_embed_dim"], 8),
        **dict.fromkeys(["d_model", "encoder_hidden_dim", "decoder_hidden_dim"], 32),
        **dict.fromkeys(
            ["encoder_dim_feedforward", "decoder_dim_feedforward", "task_encoder_hidden_dim"], 16
        ),
        "encoder_in_channels": [16, 32, 64],
        "vision_features_channels": [32, 32, 32],
        "decoder_num_layers": 2,
        "num_queries": 6,
        "apply_layernorm_after_vision_backbone": False,
    },
    "rt_detr": real_time,
    "rt_detr_v2": real_time,
    "d_fine": lambda: real_time(decoder_n_points=[3, 6, 3]),
    "deimv2": lambda: real_time(decoder_n_points=[3, 6, 3]),
    "pp_doclayout_v2": real_time,
    "pp_doclayout_v3": lambda: real_time(backbone_config=resnet(1, 2, 3, 4), x4_feat_dim=8),
    "pp_doclayout_v4": real_time,
    "lw_detr": lambda: (
        on_a_vit(model_type="lw_detr_vit", window_block_indices=[0]) | {"projector_scale_factors": [2.0, 1.0]}
    ),
    "rf_detr": lambda: on_a_vit(model_type="rf_detr_dinov2"),
    "mask2former": lambda: (
        MASKS
        | {"backbone_config": swin(1, 2, 3, 4), "hidden_dim": 32, "feature_size": 32, "mask_feature_size": 32}
    ),
    "oneformer": lambda: (
        MASKS | {"backbone_config": swin(1, 2, 3, 4), "hidden_dim": 32, "conv_dim": 32, "mask_dim": 32}
    ),
}


def build(name, **options):
    """Return the model without its heads where there is one, and its keyword arguments."""
    kind = transformers.CONFIG_MAPPING[name.replace("_", "-") if name.endswith(("dino", "turbo")) else name]
    if transformers.__version__.startswith("4.") and name in ("deformable_detr", "omdet_turbo"):
        options |= {"backbone": None, "use_timm_backbone": False, "use_pretrained_backbone": False}
    config = kind(**OPTIONS[name]() | options)
    prefix = kind.__name__.removesuffix("Config")
    model = getattr(transformers, prefix + ("ForObjectDetection" if name == "omdet_turbo" else "Model"))(
        config
    )
    for key, parameter in model.named_parameters():
        if "sampling_offsets" in key or "attention_weights" in key:  # They start where slopes are ambiguous.
            torch.nn.init.normal_(parameter, std=0.3)
        elif parameter.dim() == 4 or key.endswith(("value_proj.weight", "output_proj.weight")):
            # With the first weights of some models, the attention would fade to nothing.
            torch.nn.init.kaiming_normal_(parameter)
    return model.eval(), inputs(name)


def inputs(name):
    square = name in ("lw_detr", "rf_detr", "omdet_turbo")
    given = {"pixel_values": torch.randn(2, 3, 64, 64 if square else 96)}
    words = torch.tensor([[101, 7, 1012, 9, 102]] * 2)
    if name == "deformable_detr":  # The second image is padded.
        given["pixel_mask"] = (
            (torch.arange(96) < torch.tensor([96, 64]).view(2, 1, 1)).expand(2, 64, 96).long()
        )
    if name.endswith("grounding_dino"):
        given["input_ids"] = words
    if name == "oneformer":
        given["task_inputs"] = torch.randn(2, 77)
    if name == "omdet_turbo":
        given["classes_structure"] = torch.tensor([1, 1])
        for part in ("classes", "tasks"):
            given |= {f"{part}_input_ids": words, f"{part}_attention_mask": torch.ones_like(words)}
    return given
