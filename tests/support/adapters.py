"""LoRA adapters as PEFT itself writes and runs them."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM


def _base(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def write_adapter(base, folder, seed=0, size=0.2, **options):
    torch.manual_seed(seed)
    options = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options
    model = get_peft_model(_base(base), LoraConfig(task_type="CAUSAL_LM", **options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=size)
    model.save_pretrained(folder, save_embedding_layers=False)
    return str(folder)


def pefts_logits(base, adapter, tokens):
    model = PeftModel.from_pretrained(_base(base), adapter) if adapter else _base(base)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]


def is_pefts_answer(base, request, answer):
    """Whether each of its tokens is PEFT's greedy pick after those before it."""
    logits = pefts_logits(base, request.adapter, request.prompt + answer[:-1])
    return logits[len(request.prompt) - 1 :].argmax(dim=1).tolist() == answer
