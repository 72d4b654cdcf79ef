import inspect
import json
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmvto_fast.cli.train import parse_duration, train
from mmvto_fast.training.recipe import Recipe, Stage
from mmvto_fast.training.run_folder import stored_settings
from mmvto_fast.training.settings import RECIPE_KEYS, check_continuation, make_recipe, parse_settings, read_recipe

CPU = torch.device("cpu")


def paper(*stage_flags, **flags):
    return make_recipe(CPU, read_recipe("paper"), flags, *stage_flags)


def test_the_paper_recipe_is_section_6_1():
    recipe = paper()
    assert [(stage.resolution, stage.steps) for stage in recipe.stages] == [
        ((512, 256), 600_000),
        ((1024, 512), 200_000),
    ]
    assert (recipe.preset, recipe.batch_size, recipe.loss, recipe.condition_dropout) == ("paper", 1024, "epsilon", 0.1)
    for before in (0, 600_000):
        rates = [recipe.learning_rate_at(before + step) for step in (1, 5_000, 10_000, 200_000)]
        assert rates == pytest.approx([1e-8, 5e-5, 1e-4, 1e-4])
    assert recipe.layout_dropout == 0


def test_a_run_begun_with_an_earlier_paper_recipe_keeps_its_schedule(tmp_path):
    stored = asdict(paper(layout_dropout=0.2))
    del stored["warmup_each_stage"]
    (tmp_path / "config.json").write_text(json.dumps({"run_format_version": 1, "recipe": stored}))
    recipe = make_recipe(CPU, read_recipe("paper", stored_settings(tmp_path)), {})
    assert (recipe.learning_rate_at(600_001), recipe.layout_dropout) == (1e-4, 0.2)


@pytest.mark.parametrize("name", ["paper", "one-card", "tiny"])
def test_a_shipped_recipe_survives_being_stored(name):
    recipe = make_recipe(CPU, read_recipe(name), {})
    assert Recipe(**parse_settings(json.loads(json.dumps(asdict(recipe))))) == recipe


def test_defaults_follow_the_machine_the_model_and_the_length_of_the_run():
    assert [make_recipe(torch.device(kind), {}, {}).preset for kind in ("cpu", "cuda")] == ["tiny", "base"]
    assert make_recipe(CPU, {}, {"preset": "paper"}).learning_rate == 1e-4
    assert paper((), [30, 20]).warmup_steps == 5
    assert paper((), [30, 20], warmup_steps=40).warmup_steps == 40


def test_flags_override_the_stages():
    assert paper((), [3, 2]).stages == (Stage(512, 256, 3, 16), Stage(1024, 512, 2, 4))
    assert paper([(64, 32)], [7]).stages == (Stage(64, 32, 7),)
    recipe = paper(micro_batch=2)
    assert [recipe.micro_batch_in(stage) for stage in recipe.stages] == [2, 2]
    with pytest.raises(ValueError, match="once for each of the recipe's 2 stages"):
        paper((), [5])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("learning_rat = 1e-4", "unknown key 'learning_rat' in a recipe; did you mean learning_rate"),
        ("[[stages]]\nheight = 8\nwidth = 4\nsteps = 1\nseed = 3", "unknown key 'seed' in a stage"),
        ("[[stages]]\nheight = 8\nwidth = 4", "steps must be a whole number"),
        ("stages = []", "one or more"),
        ("stages = 3", r"stages must be \[\[stages\]\] tables"),
        ("batch_size = true", "batch_size must be a whole number"),
        ('compile = "no"', "compile must be true or false"),
        ("ema_decay = 1.0", "ema_decay must be a number from 0 to under 1"),
        ("batch_size = 1_000_000_000_000", "batch_size must be a whole number from 1 to 65,536"),
        ("workers = 100_000", "workers must be a whole number from 0 to 256"),
        ("[[stages]]\nheight = 8\nwidth = 4\nsteps = 10_000_000_000", "to 999,999,999"),
        pytest.param("clip = 1" + "0" * 400, "clip must be a number", id="huge number"),
        pytest.param("[[stages]]\n" * 101, "at most 100", id="many stages"),
        pytest.param("seed = " + "[\n" * 5000, "nested too deeply", id="deep"),
        pytest.param("a." * 10_000 + "a = 1", "line is longer than the limit", id="long key"),
        pytest.param("#\n" * 20_000, "larger than the limit", id="large"),
        ("preset = ", "line 1|end of document"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, text, cause):
    path = tmp_path / "mine.toml"
    path.write_text(text)
    with pytest.raises(ValueError, match=f"mine.toml: .*({cause})"):
        read_recipe(str(path))


_ANY_VALUE = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.text("ab"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["height", "steps"]), inner),
    max_leaves=3,
)


@given(st.dictionaries(st.sampled_from(RECIPE_KEYS), _ANY_VALUE, max_size=2))
def test_any_table_gives_a_recipe_or_an_error_that_the_command_prints(table):
    try:
        recipe = make_recipe(CPU, parse_settings(table), {})
    except (ValueError, OSError):
        return
    assert 0 <= recipe.learning_rate_at(1) <= recipe.learning_rate


def test_fsdp_refuses_state_that_it_cannot_shard():
    for flags in ({"optimizer": "adam8bit"}, {"ema": "host"}):
        with pytest.raises(ValueError, match="fsdp divides"):
            paper(parallel="fsdp", **flags)


def test_a_resumed_run_may_change_its_future_but_not_its_past():
    old = paper((), [10, 10])
    assert check_continuation(old, replace(old, ema="host"), 15) == ["ema from device to host"]
    check_continuation(old, paper((), [10, 5]), 15)
    check_continuation(old, paper((), [14, 6]), 10)
    for new in (paper((), [10, 4], warmup_steps=2), paper((), [11, 9]), replace(old, ema="off"), replace(old, seed=1)):
        with pytest.raises(ValueError, match="--resume"):
            check_continuation(old, new, 15)


def test_every_key_has_a_flag_and_is_documented():
    assert set(RECIPE_KEYS) - set(inspect.signature(train).parameters) == {"stages"}
    page = (Path(__file__).parents[2] / "docs" / "training.md").read_text()
    assert [key for key in RECIPE_KEYS if f"`{key}`" not in page] == []


def test_durations():
    assert [parse_duration(text) for text in ("90", "45m", "1.5h", "2d", "3:30:05")] == [90, 2700, 5400, 172800, 12605]
    with pytest.raises(ValueError, match="--max-time"):
        parse_duration("3:30")  # minutes or hours?
