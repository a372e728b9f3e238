"""A small random Qwen3.5 from transformers, saved with a tokenizer whose words are w0, w1, ..."""

import tokenizers
import torch
import transformers

WORDS = 96
SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
EXPERTS = {
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 24,
}


def save(folder, *, moe=False, saving=None, **changes):
    """Returns the model. Its norms and decays are such that every weight and token matters."""
    if moe:
        config = transformers.Qwen3_5MoeTextConfig(**SIZES | EXPERTS | changes)
    else:
        dense = {"intermediate_size": 48, "tie_word_embeddings": True}
        config = transformers.Qwen3_5TextConfig(**SIZES | dense | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        mean = -4 if "A_log" in name else 1 if "linear_attn.norm" in name else 0
        weight.normal_(mean, 0.3 if weight.ndim == 1 else weight.shape[-1] ** -0.5)
    model.save_pretrained(folder, **saving or {})
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "w1 {{ messages[0].content }}{% if add_generation_prompt %} w2{% endif %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
    tokenizer.save_pretrained(folder)
    return model


def regrets(model, prompt, tokens):
    """How far each token's logit is below the best, after the prompt and the tokens before it."""
    scores = model(torch.tensor([[*prompt, *tokens[:-1]]])).logits[0, len(prompt) - 1 :]
    return (scores.max(dim=1).values - scores[range(len(tokens)), tokens]).numpy()
