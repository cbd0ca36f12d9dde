"""Fine-tunes distilgpt2 with AdamW through the Trainer, dense and compressed, and plots the losses.

torchrun --nproc-per-node 2 -m benchmarks.finetune [--only NAME ...]

It needs matplotlib, and downloads the model from Hugging Face. The text is the language reference
that comes with Python (PSF licence). Results add up in --results, so candidates can be run singly.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import gradcomp

MODEL, EMBEDDING = "distilbert/distilgpt2", "transformer.wte.weight"
TOKENS, HELD_OUT = 128, 32  # in a sequence; sequences


def apart(embedding: gradcomp.Method, rest: gradcomp.Method) -> gradcomp.Method:
    return gradcomp.PerLayer({EMBEDDING: embedding}, default=rest)


CANDIDATES: dict[str, Callable[[], gradcomp.Method]] = {
    "Dense": gradcomp.Dense,
    "PowerSGD": gradcomp.PowerSGD,
    "TopK": gradcomp.TopK,
    "OneBit": gradcomp.OneBit,
    "PowerSGD, dense embedding": lambda: apart(gradcomp.Dense(), gradcomp.PowerSGD()),
    "TopK, dense embedding": lambda: apart(gradcomp.Dense(), gradcomp.TopK()),
    "DGC with a 40-step ramp": lambda: gradcomp.DGC(warmup_steps=40),
    "PowerSGD at rank 32": lambda: gradcomp.PowerSGD(32),
}


def sequences(tokenizer) -> tuple[list[dict], list[dict]]:
    """For training, and held out. Topics overlap, so each paragraph is kept once."""
    paragraphs = (" ".join(each.split()) for text in topics.values() for each in text.split("\n\n"))
    tokens = tokenizer("\n".join(dict.fromkeys(paragraphs)), verbose=False)["input_ids"]
    cut = [tokens[start : start + TOKENS] for start in range(0, len(tokens) - TOKENS, TOKENS)]
    random.Random(0).shuffle(cut)
    examples = [{"input_ids": each, "labels": each} for each in cut]
    return examples[HELD_OUT:], examples[:HELD_OUT]


def finetune(method: gradcomp.Method, steps: int, seed: int, folder: str) -> dict:
    training, held_out = sequences(transformers.AutoTokenizer.from_pretrained(MODEL))
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=4,
        eval_strategy="steps",
        eval_steps=steps // 5,
        eval_on_start=True,
        prediction_loss_only=True,
        save_strategy="no",
        seed=seed,
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    trainer = transformers.Trainer(model, arguments, train_dataset=training, eval_dataset=held_out)
    gradcomp.register_trainer(trainer, method)
    trainer.train()
    history = trainer.state.log_history
    losses = [(entry["step"], entry["eval_loss"]) for entry in history if "eval_loss" in entry]
    return {"losses": losses, "ratio": method.stats().ratio}


def report(results: dict[str, dict], plot: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    dense = results["Dense"]["losses"][-1][1]
    print("| Setting | Times fewer bytes | Held-out loss | Above dense |\n|---|---|---|---|")
    for name, result in sorted(results.items(), key=lambda item: -item[1]["losses"][-1][1]):
        loss, ratio = result["losses"][-1][1], result["ratio"]
        print(f"| {name} | {ratio:.3g} | {loss:.3f} | {loss / dense - 1:.1%} |")
        style = {"color": "black"} if name == "Dense" else {"ls": "--" if "," in name else "-"}
        axes.plot(*zip(*result["losses"][1:]), marker=".", label=f"{name} ({ratio:.3g}x)", **style)
    axes.axhline(1.01 * dense, color="grey", lw=0.7, ls=":", label="1% above dense")
    axes.set(xlabel="Step", ylabel="Held-out loss", title="distilgpt2 with AdamW")
    figure.legend(loc="outside right upper", fontsize="small")
    figure.savefig(plot, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=CANDIDATES, default=CANDIDATES, metavar="NAME")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--results", type=Path, default=Path("build/finetune.json"))
    parser.add_argument("--plot", type=Path, default=Path("build/finetune.png"))
    arguments = parser.parse_args()
    path = arguments.results
    path.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(path.read_text()) if path.exists() else {}
    leads = True
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as folder:
            results[name] = finetune(CANDIDATES[name](), arguments.steps, arguments.seed, folder)
        if leads := torch.distributed.get_rank() == 0:
            path.write_text(json.dumps(results))
    if leads and "Dense" in results:
        report(results, arguments.plot)


if __name__ == "__main__":
    main()
