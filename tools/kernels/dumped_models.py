"""Dump one training step of a pretrained model with msprobe, on the CPU. tools/accuracy/msprobe_dumps.py runs this.

Run it as `python dumped_models.py FOLDER NAME...`, where a name is MODEL-PRECISION-TASK, such as llama-float32-tensor.
It needs transformers and mindstudio-probe. To save time, a language model keeps only its first blocks and its first
tokens, and the images are small.
"""

import json
import multiprocessing
import sys
import tempfile
from contextlib import nullcontext

import torch
import transformers
from msprobe.pytorch import PrecisionDebugger
from transformers import AutoModel, AutoModelForCausalLM

BLOCKS, TOKENS = 2, 2048


def with_few_tokens(model):
    model.resize_token_embeddings(TOKENS)
    return model


def encoder():
    """Return a BERT encoder, and a function that computes a loss with it."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = with_few_tokens(AutoModel.from_pretrained(name, num_hidden_layers=BLOCKS))
    tokens, mask = torch.randint(1000, TOKENS, (2, 24)), torch.ones(2, 24, dtype=torch.int64)
    mask[1, 17:] = 0
    return model, lambda: model(tokens, attention_mask=mask).pooler_output.float().square().mean()


def language_model(name, **settings):
    """Return a causal language model, and a function that computes its loss."""
    model = with_few_tokens(AutoModelForCausalLM.from_pretrained(name, **settings))
    tokens = torch.randint(TOKENS, (2, 16))
    return model, lambda: model(tokens, labels=tokens).loss


def resnet():
    """Return the first two stages of ResNet-50, with batch norms that train, and a function that computes a loss."""
    model = AutoModel.from_pretrained("microsoft/resnet-50").train()
    del model.encoder.stages[2:]
    images = torch.randn(2, 3, 32, 32)
    return model, lambda: model(images.to(model.dtype)).pooler_output.float().square().mean()


MODELS = {
    "bert": encoder,
    "llama": lambda: language_model("HuggingFaceTB/SmolLM2-135M-Instruct", num_hidden_layers=BLOCKS),
    "gpt2": lambda: language_model("distilbert/distilgpt2", n_layer=BLOCKS, attn_implementation="eager"),
    "resnet": resnet,
}


def dump(folder, name, precision, task):
    """Dump a forward and a backward pass of the model ``name`` into ``folder``."""
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    model, compute_loss = MODELS[name]()
    model.to(torch.float32 if precision == "autocast" else getattr(torch, precision))
    with tempfile.NamedTemporaryFile("w", suffix=".json") as config:
        json.dump({"task": task, "dump_path": folder, "level": "L1", "risk_level": "ALL", task: {}}, config)
        config.flush()
        debugger = PrecisionDebugger(config_path=config.name)
    debugger.start(model)
    with torch.autocast("cpu", torch.bfloat16) if precision == "autocast" else nullcontext():
        loss = compute_loss()
    loss.backward()
    debugger.stop()
    debugger.step()


def main():
    for name in sys.argv[2:]:  # msprobe takes one configuration in a process
        child = multiprocessing.get_context("fork").Process(
            target=dump, args=(f"{sys.argv[1]}/{name}", *name.split("-"))
        )
        child.start()
        child.join()
        if child.exitcode:
            sys.exit(f"dumping {name} failed")


if __name__ == "__main__":
    main()
