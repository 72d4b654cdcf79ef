"""The paper's caption form (section 6.2): a colon between question and answer, and semicolons between the pairs."""

from __future__ import annotations

from mmvto_fast.data.layout.questions import Layout

QUESTIONS = {
    "sleeve": "What is the type of the sleeve?",
    "rolled": "Is the sleeve rolled up?",
    "tucked": "Is the top garment tucked in?",
    "outer": "Is the person wearing outer top?",
    "closed": "Is the outer top closed (e.g. zipper up or button on)?",
}
ANSWERS = {  # in the order of their numbers
    "sleeve": ("Not applicable", "Sleeveless", "Short sleeve", "Middle sleeve", "Long sleeve"),
    "rolled": ("Not applicable", "Sleeve type is not long", "Yes", "No"),
    "tucked": ("Not applicable", "Not wearing top garment", "Can not determine", "Yes", "No"),
    "outer": ("Not applicable", "Yes", "No"),
    "closed": ("Not applicable", "Not wearing outer top", "Can not determine", "Yes", "No"),
}


def layout_caption(layout: Layout) -> str:
    """All five questions with their answers. `parse_layout` reads it back."""
    pairs = layout._asdict().items()
    return "; ".join(f"{QUESTIONS[question]}: {ANSWERS[question][answer]}" for question, answer in pairs)
