"""The script that tools/accuracy/ported_trainer.py captures: a `Trainer` step that was ported to an NPU.

It uses gradient checkpointing, bfloat16 autocast and gradient accumulation. It knows nothing of goldens, and alone it
stops at its import of torch_npu. Its arguments are the model (gpt2 or llama) and the kind of checkpoint (reentrant or
non-reentrant). It needs transformers 5 and accelerate, and downloads DistilGPT2.
"""

import sys
import tempfile

import torch
import torch_npu
from torch_npu.contrib import transfer_to_npu  # noqa: F401
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, Trainer, TrainingArguments, set_seed

PRETRAINED = "distilbert/distilgpt2"
SENTENCES = ["The city will open a new school next year.", "She said that the team would play again today."]
VOCABULARY = 4096  # GPT-2 numbers its tokens from the commonest, and these include all those of the sentences
LLAMA = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
}


def make_model(name):
    """Return a small Llama with random weights, or the first two blocks of DistilGPT2, with their dropout."""
    if name == "llama":
        return AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA))
    model = AutoModelForCausalLM.from_pretrained(PRETRAINED, n_layer=2)
    model.resize_token_embeddings(VOCABULARY)
    return model


def main(name, checkpoint):
    torch_npu.npu.set_device("npu:0")
    torch.npu.set_compile_mode(jit_compile=False)
    set_seed(0)
    tokens = AutoTokenizer.from_pretrained(PRETRAINED)(SENTENCES).input_ids
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=1,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            bf16=True,
            gradient_checkpointing=True,
            gradient_checkpointing_kwargs={"use_reentrant": checkpoint == "reentrant"},
            optim="adamw_torch_npu_fused",
            report_to="none",
        )
        assert arguments.device.type == "npu"
        data = [{"input_ids": row, "labels": row} for row in tokens]
        print(Trainer(make_model(name).npu(), arguments, train_dataset=data).train().training_loss)
    torch.npu.synchronize()


if __name__ == "__main__":
    main(*sys.argv[1:])
