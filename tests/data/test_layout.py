import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmvto_fast.data import Layout, Procedural, layout_caption, overlaid, parse_layout
from mmvto_fast.data.layout.phrases import UNDERSTOOD
from mmvto_fast.data.layout.questions import COMPLETE_LAYOUTS, CONSISTENT_LAYOUTS, LAYOUT_ANSWERS, agrees, is_consistent

ANY_LAYOUT = st.builds(Layout, *(st.sampled_from(list(answers.values())) for answers in LAYOUT_ANSWERS.values()))
CONSISTENT_LAYOUT = st.sampled_from(CONSISTENT_LAYOUTS)
MEANINGS = {
    (4, 2, 3, 0, 0): [
        "rolled sleeves, shirt tucked in",
        "Roll up the sleeves AND tuck in the shirt.",
        "tucked-in T-shirt with long sleeves rolled up",
        "\u201crolled-up sleeves; top is tucked\u201d\r\n",
        "rolled: yes, tucked: yes",
        "is the sleeve rolled up: YES;Is the top garment tucked in? : Yes.",
    ],
    (0, 0, 4, 0, 0): [
        "shirt tucked out",
        "untucked",
        "tuck out the shirt",
        "don\u2019t tuck in the shirt",
        "not tucked",
    ],
    (4, 3, 0, 0, 0): ["roll down the sleeve", "unrolled sleeves", "sleeves aren't rolled up", "no rolled sleeves"],
    (2, 1, 0, 0, 0): ["short sleeves", "a short-sleeved blouse", "not rolled, short sleeves"],
    (1, 1, 1, 0, 0): ["no sleeves, no top", "sleeveless, not wearing top garment"],
    (0, 0, 0, 1, 4): [
        "open jacket",
        "Open the outer top.",
        "coat unzipped",
        "jacket not closed",
        "jacket, jacket open",
    ],
    (0, 0, 0, 1, 3): ["closed jacket", "button up the cardigan", "jacket is not open"],
    (0, 0, 0, 2, 1): ["no jacket", "without a coat", "not wearing an outer top"],
    (4, 0, 0, 1, 0): ["long sleeves and a jacket"],
}


@pytest.mark.parametrize(("meaning", "texts"), MEANINGS.items(), ids=[texts[0] for texts in MEANINGS.values()])
def test_phrases_as_people_type_them(meaning, texts):
    assert {text: parse_layout(text) for text in texts} == dict.fromkeys(texts, meaning)


def test_the_phrases_that_errors_list_all_mean_something_different():
    assert len({parse_layout(phrase) for phrase in UNDERSTOOD} - {Layout()}) == len(UNDERSTOOD)


def test_the_caption_has_the_papers_form():
    assert layout_caption(parse_layout("rolled sleeves, no jacket")) == (
        "What is the type of the sleeve?: Long sleeve; Is the sleeve rolled up?: Yes; "
        "Is the top garment tucked in?: Not applicable; Is the person wearing outer top?: No; "
        "Is the outer top closed (e.g. zipper up or button on)?: Not wearing outer top"
    )


def test_every_consistent_layout_makes_the_round_trip():
    assert len(CONSISTENT_LAYOUTS) == 13 * 5 * 11
    assert [parse_layout(layout_caption(layout)) for layout in CONSISTENT_LAYOUTS] == list(CONSISTENT_LAYOUTS)


def test_drawn_figures_have_complete_layouts():
    figures = Procedural((64, 32))
    assert {figures.scene(index).layout for index in range(300)} <= set(COMPLETE_LAYOUTS)


REFUSED = {
    "unknown phrase": [
        "red hat",
        "not sleeveless",
        "no open jacket",
        "not untucked",
        "not rolled or tucked",
        "¬tucked",
    ],
    "contradicts itself": [
        "sleeveless, rolled sleeves",
        "short sleeves, roll down the sleeve",
        "tucked in and untucked",
        "no jacket, jacket open",
        "no top, tucked in",
        "rolled: not applicable; rolled sleeves",
    ],
    "unknown question": ["Is it raining?: Yes"],
    "unknown answer": ["sleeve: yes", "rolled:"],
    "says nothing": ["", " , and the."],
}


@pytest.mark.parametrize(("cause", "texts"), REFUSED.items(), ids=REFUSED)
def test_an_error_lists_what_is_understood(cause, texts):
    for text in texts:
        with pytest.raises(ValueError, match=rf"{cause}.*Understood.*rolled sleeves.*jacket open"):
            parse_layout(text)


def test_a_huge_text_is_refused_without_being_echoed():
    with pytest.raises(ValueError, match=r"at most 1000 characters, got 800000$"):
        parse_layout("tucked, " * 100_000)


@pytest.mark.parametrize(
    ("base", "wanted", "result"),
    [
        ("short sleeves, untucked, no jacket", "tucked in", "short sleeves, tucked in, no jacket"),
        ("short sleeves, untucked", "rolled: yes; sleeve: not applicable", "rolled sleeves, untucked"),
        ("short sleeves", "long sleeves", "long sleeves"),
        ("no jacket, tucked in", "jacket", "jacket, tucked in"),
        ("jacket closed, tucked: cannot determine", "no jacket", "no jacket"),
    ],
)
def test_overlaying_repairs_what_it_rules_out(base, wanted, result):
    assert overlaid(parse_layout(base), parse_layout(wanted)) == parse_layout(result)


@settings(max_examples=100)
@given(ANY_LAYOUT, CONSISTENT_LAYOUT)
def test_an_overlay_is_consistent_and_has_the_wanted_answers(base, wanted):
    result = overlaid(base, wanted)
    assert is_consistent(result)
    assert agrees(result, wanted)
    assert overlaid(result, wanted) == overlaid(result, Layout()) == result
    assert overlaid(Layout(*map(int, base)), wanted) == result  # as from a row of a tensor
