"""Tiny models with random weights and a byte-level tokenizer, built without a download."""

CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def tiny_tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    symbols = ["<eos>", "<system>", "<user>", "<assistant>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(symbols[:4])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>", chat_template=CHAT_TEMPLATE)


def tiny_chat(template=CHAT_TEMPLATE, tokenizer=None, **variables):
    from rollcall_runner.tasks.chat.codec import Chat
    from rollcall_runner.tasks.chat.template import ChatTemplate

    tokenizer = tokenizer or tiny_tokenizer()
    return Chat(tokenizer, template and ChatTemplate(tokenizer, template, variables), len(tokenizer), [0])


def tiny_model(folder, model_type="llama", **changes):
    """Save a two-layer model and its tokenizer in `folder`, and return the folder."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    tokenizer = tiny_tokenizer()
    shape = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": True,
        "initializer_range": 0.1,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    torch.manual_seed(0)
    shape, kind = shape | changes, AutoModelForCausalLM
    if vision := shape.pop("vision_config", None):
        shape = {"text_config": shape, "vision_config": vision, "tie_word_embeddings": shape["tie_word_embeddings"]}
        kind = AutoModelForImageTextToText
    model = kind.from_config(AutoConfig.for_model(model_type, **shape), dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # norms of 1 and biases of 0 would hide a mix-up among them
                parameter.add_(0.2 * torch.randn_like(parameter))
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(std=0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
