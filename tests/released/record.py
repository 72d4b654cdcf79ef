"""Records what a release stores, what it makes of those files, and what its manual shows and names.

    PYTHONPATH=CHECKOUT python tests/released/record.py tests/released/VERSION

CHECKOUT is the release, built. A recording is never made again by later code: its point is that it is old.
"""

import inspect
import json
import os
import pkgutil
import re
import shutil
import sys
import tomllib
from pathlib import Path
from random import Random

import torch
from commands import EVALUATE, LABEL, RESUME, SAMPLE, SAMPLE_LIST, run
from typer.main import get_command

import mmvto_fast as mf
from mmvto_fast.cli import app
from mmvto_fast.data import Procedural
from mmvto_fast.measure.synthetic import randomize
from tests.data.drawn_files import write_lay_flat, write_person
from tests.labelling.tiny_models import write_smolvlm

CHECKOUT = Path(mf.__file__).parents[1]
WORK = Path("/tmp/mmvto-fast-release")  # a run and a results folder store absolute paths
LAYOUTS = {
    "ann": "rolled sleeves, tucked in, no jacket",
    "bea": "sleeveless, untucked, no jacket",
    "cat": "sleeves rolled down, untucked, jacket open",
}
# The Python names in the user's pages, by module. Paths into the source, given for contributors, are no promise.
NAMES = {
    "": """accelerate diffusion_loss film_group_norm garment_cross_attention joined_attention kv_concat_attention
        packed_garment_attention Conditions Conditions.drop Conditions.to UDiTConfig UDiTConfig.preset
        UDiT UDiT.backends UDiT.configure UDiT.encode UDiT.forward UDiT.from_pretrained UDiT.save_pretrained""",
    ".nn": """dit_context FiLMGroupNorm FiLMGroupNorm.forward FiLMGroupNorm.configure
        KVConcatAttention KVConcatAttention.forward KVConcatAttention.configure
        GarmentCrossAttention GarmentCrossAttention.forward GarmentCrossAttention.configure
        ResBlock ResBlock.forward ResBlock.configure DiTBlock DiTBlock.forward DiTBlock.configure""",
    ".ops.attention": "attention_backend",
    ".data": """collate contact_sheet layout_caption open_dataset overlaid parse_layout Batch.to DataError NoSuchSplit
        FileDataset.record Procedural Procedural.render Procedural.scene""",
    ".data.preprocess": "prepare",
    ".data.records": "LayFlatFiles PersonFiles",
    ".tryon": """Sampling PersonFeatures.load PersonFeatures.save TryOnPipeline TryOnPipeline.__call__
        TryOnPipeline.from_pretrained TryOnPipeline.try_on TryOnPipeline.velocity""",
    ".training.finetune": "finetune_person",
    ".training.parallel": "compile_blocks distribute",
    ".training.step": "accumulate_gradients update_if_finite",
    ".evaluation.pairs": "Pairs",
    ".evaluation.scoring": "score",
}


def write_json(path, value):
    Path(path).write_text(json.dumps(value, indent=1) + "\n")


def write_photos():
    """Three drawn people and a top, as PNGs, which every decoder reads alike. Returns the people's entries."""
    Path("photos").mkdir()
    people, figures = {}, Procedural((64, 32), kinds=("upper", "lower"))
    for name in LAYOUTS:
        scene = figures.scene(Random(name).randrange(len(figures)))
        files = {"image": f"{name}.png", "parse_map": f"{name}-parts.png", "keypoints": f"{name}.json"}
        write_person(scene, *(Path("photos", file) for file in files.values()), height=64)
        people[name] = files | {"labels": "dress_code"}
    write_lay_flat(scene.outfit.only("upper"), "photos/top.png", "photos/top-mask.png", height=64)
    return people


def write_manifest(path, rows):
    Path(path).write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def store_run():
    """Cut off in its first stage, so that resuming crosses into the second."""
    torch.manual_seed(0)
    model = mf.UDiT(mf.UDiTConfig((4, 8), (1, 1), dit_depth=1, dit_width=16, heads=2, embedding_width=4))
    randomize(model)
    model.save_pretrained("../start")
    run(
        "train --out run --checkpoint ../start --resolution 32x16 --steps 4 --resolution 40x20 --steps 3 --stop-at 3 "
        "--batch-size 3 --learning-rate 0.01 --warmup-steps 4 --layout-dropout 0.5 --condition-dropout 0.3 "
        "--held-out-samples 1 --sheet-samples 0 --precision fp32"
    )
    run(
        "finetune --checkpoint run --person procedural:3 --data procedural --out person.safetensors --garment upper "
        "--pairs 2 --steps 4 --learning-rate 0.5 --sampler-steps 2 --precision fp32"
    )
    run(f"{SAMPLE_LIST} --out results")
    run(EVALUATE)


def store_labeller():
    people, top = write_photos(), {"image": "top.png", "mask": "top-mask.png"}
    lessons = [{"person": people[name], "garments": {"upper": top}, "layout": text} for name, text in LAYOUTS.items()]
    shutil.copy("photos/cat.png", "photos/held-out.png")
    held_out = lessons[-1] | {"person": people["cat"] | {"image": "held-out.png"}, "split": "test_paired"}
    write_manifest("photos/lessons.jsonl", [*lessons, held_out])
    run(
        f"label train --model {write_smolvlm(Path('../tiny'))} --data photos/lessons.jsonl --out labeller "
        "--steps 50 --batch-size 3 --learning-rate 5e-3 --resolution 32x16 --precision fp32"
    )
    rows = [{"split": "test", "person": people["ann"], "garments": {"upper": wearer}} for wearer in people.values()]
    rows.append({"split": "test", "person": people["bea"], "garments": {"upper": top}, "layout": LAYOUTS["cat"]})
    write_manifest("photos/unlabelled.jsonl", rows)
    run(f"{LABEL} --out photos/labelled.jsonl")


def record_outcomes(out):
    for name, command in SAMPLE.items():
        run(f"{command} --out {name}")
        shutil.copytree(f"{name}/pictures", out / name)
    run(RESUME)
    shutil.copy("run/metrics.jsonl", out)
    run(f"{SAMPLE_LIST} --out resumed")
    shutil.copytree("resumed/pictures", out / "resumed")


def options(command, name="mmvto-fast"):
    flags = [flag for each in command.params for flag in (*each.opts, *each.secondary_opts) if flag.startswith("-")]
    yield name, " ".join(flags)
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from options(subcommand, f"{name} {word}")


def record_manual(out):
    pages = {page.name: page.read_text() for page in [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]}
    examples = {name: re.findall(r"```python\n.*?```", text, re.DOTALL) for name, text in pages.items()}
    sections = ("\n\n".join([f"# {name}", *blocks]) for name, blocks in examples.items() if blocks)
    (out / "examples.txt").write_text("\n\n".join(sections) + "\n")

    def named(pattern):
        return sorted(set(re.findall(pattern, "".join(pages.values()))))

    def parameters(name):
        listed = inspect.signature(pkgutil.resolve_name(name)).parameters.values()
        by_name = [each.name for each in listed if each.kind == each.KEYWORD_ONLY]
        by_place = [each.name for each in listed if each.kind == each.POSITIONAL_OR_KEYWORD]
        return " ".join([*by_place, "*", *by_name])

    qualified = [f"mmvto_fast{module}:{name}" for module, names in NAMES.items() for name in names.split()]
    names = {
        "python": {name: parameters(name) for name in qualified},
        "commands": dict(options(get_command(app))),
        "modules": named(r"python -m (benchmarks\.\w+)"),
        "scripts": named(r"examples/\w+\.\w+"),
        "make": named(r"(?m)(?:^|`)make ([a-z-]+)"),
        "extras": sorted(tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["optional-dependencies"]),
        "recipes": sorted(path.stem for path in CHECKOUT.glob("mmvto_fast/training/recipes/*.toml")),
    }
    write_json(out / "names.json", names)


def main(out):
    for folder in (WORK / "stored", out / "outcomes"):
        folder.mkdir(parents=True)
    os.chdir(WORK / "stored")
    store_run()
    store_labeller()
    run("bench film_group_norm --shape 1x32x8x8 --dtype fp32 --passes forward --out rows.jsonl")
    shutil.copytree(WORK / "stored", out / "stored")
    record_outcomes(out / "outcomes")
    record_manual(out)
    shutil.rmtree(WORK)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
