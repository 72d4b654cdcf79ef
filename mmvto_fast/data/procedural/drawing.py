"""Draws a scene, or its clothes alone, back to front."""

from __future__ import annotations

import numpy as np

from mmvto_fast.data.layout.questions import Closed, Layout, Rolled, Sleeve, Tucked
from mmvto_fast.data.preprocess.photos import GREY, GarmentPhoto, Part, PersonPhoto
from mmvto_fast.data.procedural.body import COLLAR, CROTCH, EAR, EYE, NOSE, SIDES, WAIST, Body
from mmvto_fast.data.procedural.canvas import UNIT_CIRCLE, Canvas, Fabric, Panel, blend, ellipse
from mmvto_fast.data.procedural.scene import Figure, Garment, Outfit, Scene, Stance, Styling

# Positions on the arm: 1 is the elbow and 2 the wrist.
SLEEVE_ENDS = {Sleeve.SLEEVELESS: 0.0, Sleeve.SHORT: 0.5, Sleeve.MIDDLE: 1.25, Sleeve.LONG: 1.95}
ROLLED_CUFF = (1.05, 1.32)
TATTOO = (1.48, 1.76)
# Levels on the torso.
LOOSE_HEM, JACKET_HEM = 0.0, 0.015
# How far each layer stands off the skin.
INNER_EASE, LOOSE_EASE, OUTER_EASE = 0.004, 0.008, 0.012
JACKET_OPENING = 0.036  # half of the gap in an open jacket

MANNEQUIN = Figure(stature=1, build=1, skin=GREY, hair=GREY, hair_length=0, shoes=GREY, tattoo=GREY, tattoo_arm=0)
LAID_OUT = Stance(shift=0, lean=0, head_tilt=0, arms=((0.4, 0.3),) * 2, legs=((0.08, 0.08),) * 2)


def draw_person(scene: Scene, height: int) -> PersonPhoto:
    """A picture `height` pixels high and half as wide, with its exact parse map and keypoints."""
    canvas, body = Canvas(height, scene.backdrop), Body(scene.figure, scene.stance)
    _draw_trunk(canvas, body, scene.figure)
    _draw_clothes(canvas, body, scene.outfit, scene.layout)
    _draw_arms(canvas, body, scene.figure)
    _draw_sleeves(canvas, body, scene.outfit, scene.layout)
    _draw_head(canvas, body, scene.figure)
    keypoints = np.array([(joint.real, joint.imag) for joint in body.joints()], np.float32) * height
    return PersonPhoto(canvas.picture, np.asarray(canvas.parts), keypoints)


def draw_lay_flat(outfit: Outfit, height: int) -> GarmentPhoto:
    """The clothes with nobody in them: sleeves down, and an outer top open to show what is under it."""
    canvas, body, layout = Canvas(height, GREY), Body(MANNEQUIN, LAID_OUT), outfit.layout(Styling())
    _draw_clothes(canvas, body, outfit, layout)
    _draw_sleeves(canvas, body, outfit, layout)
    return GarmentPhoto.lay_flat(canvas.picture, np.asarray(canvas.parts) > 0)


def _draw_trunk(canvas: Canvas, body: Body, figure: Figure) -> None:
    """All of the figure that lies behind the clothes."""
    skin, size = Fabric(figure.skin), figure.stature
    crown = [body.on_head(0.052 * point - 0.012j) for point in UNIT_CIRCLE if point.imag <= 0]
    tips = [body.on_head(complex(0.05 * side, figure.hair_length)) for side in reversed(SIDES)]
    canvas.paint(Part.HEAD, Fabric(figure.hair), Panel([*crown[1:], crown[0], *tips]))
    for side, leg in zip(SIDES, body.legs, strict=True):
        canvas.paint(Part.LEGS, skin, *leg.panels(0, 2))
        shoe = ellipse(leg.point(2) + size * complex(0.008 * side, 0.016), 0.029 * size, 0.018 * size)
        canvas.paint(Part.SHOES, Fabric(figure.shoes), Panel(shoe))
    neck = [body.on_torso(corner + COLLAR * 1j) for corner in (-0.018 - 0.04j, 0.018 - 0.04j, 0.02, -0.02)]
    chest = body.flank(-1, COLLAR, WAIST) + body.flank(1, COLLAR, WAIST)[::-1]
    canvas.paint(Part.NECK, skin, Panel(neck), Panel(chest))


def _draw_arms(canvas: Canvas, body: Body, figure: Figure) -> None:
    size = figure.stature
    for arm in body.arms:
        hand = ellipse(arm.point(2.18), 0.016 * size, 0.029 * size, arm.turn(2))
        canvas.paint(Part.ARMS, Fabric(figure.skin), *arm.panels(0, 2), Panel(hand))
    ink = Fabric(figure.tattoo, figure.skin, "diamonds", period=0.014)
    canvas.paint(Part.ARMS, ink, *body.arms[figure.tattoo_arm].panels(*TATTOO))


def _draw_head(canvas: Canvas, body: Body, figure: Figure) -> None:
    def oval(centre: complex, half_width: float, half_height: float) -> Panel:
        return Panel([body.on_head(point) for point in ellipse(centre, half_width, half_height)])

    def pair(centre: complex, half_width: float, half_height: float) -> list[Panel]:
        return [oval(complex(side * centre.real, centre.imag), half_width, half_height) for side in SIDES]

    skin = Fabric(figure.skin)
    canvas.paint(Part.HEAD, skin, oval(0, 0.041, 0.053), *pair(EAR, 0.006, 0.01))
    canvas.paint(Part.HEAD, Fabric(figure.hair), oval(-0.04j, 0.038, 0.019))
    canvas.paint(Part.HEAD, Fabric((40, 30, 30)), *pair(EYE, 0.003, 0.003))
    canvas.paint(Part.HEAD, skin, oval(NOSE, 0.002, 0.003))
    canvas.paint(Part.HEAD, Fabric(blend(figure.skin, (190, 40, 60), 0.6)), oval(0.032j, 0.011, 0.002))


def _draw_clothes(canvas: Canvas, body: Body, outfit: Outfit, layout: Layout) -> None:
    """Everything but the sleeves."""
    top, outer, bottom, dress = outfit
    tucked = layout.tucked is Tucked.YES
    if top and tucked:
        canvas.paint(Part.UPPER, top.fabric, _bodice(body, top, WAIST + 0.01, INNER_EASE))
    if bottom:
        _draw_bottom(canvas, body, bottom)
    if top and not tucked:
        canvas.paint(Part.UPPER, top.fabric, _bodice(body, top, LOOSE_HEM, LOOSE_EASE))
    if dress:
        skirt = _skirt(body, dress, LOOSE_EASE)
        canvas.paint(Part.FULL, dress.fabric, _bodice(body, dress, WAIST, LOOSE_EASE), skirt)
    if outer:
        _draw_jacket(canvas, body, outer, closed=layout.closed is Closed.YES)


def _draw_bottom(canvas: Canvas, body: Body, bottom: Garment) -> None:
    def girdle(lower_level: float) -> Panel:
        right, left = (body.flank(side, WAIST, lower_level, INNER_EASE) for side in SIDES)
        return body.panel(right + left[::-1])

    if bottom.flare:
        panels = [_skirt(body, bottom, INNER_EASE)]
    else:
        panels = [*(panel for leg in body.legs for panel in leg.panels(0, bottom.hem, INNER_EASE)), girdle(CROTCH)]
    canvas.paint(Part.LOWER, bottom.fabric, *panels)
    canvas.paint(Part.LOWER, Fabric(blend(bottom.fabric.ground, (0, 0, 0), 0.3)), girdle(WAIST + 0.014))


def _draw_jacket(canvas: Canvas, body: Body, jacket: Garment, closed: bool) -> None:
    for side in SIDES:
        opening = 0 if closed else side * JACKET_OPENING
        front = [body.on_torso(complex(opening, level)) for level in (JACKET_HEM, COLLAR + jacket.neckline)]
        canvas.paint(Part.UPPER, jacket.fabric, body.panel(body.flank(side, COLLAR, JACKET_HEM, OUTER_EASE) + front))
        placket = [*front, *(point + side * 0.006 * body.turn for point in reversed(front))]
        canvas.paint(Part.UPPER, Fabric(jacket.fabric.accent), Panel(placket))


def _draw_sleeves(canvas: Canvas, body: Body, outfit: Outfit, layout: Layout) -> None:
    garment = outfit.sleeved
    if garment is None:
        return
    part = Part.FULL if garment is outfit.dress else Part.UPPER
    rolled = layout.rolled is Rolled.YES
    ease = LOOSE_EASE if outfit.outer else INNER_EASE
    end = ROLLED_CUFF[1] if rolled else SLEEVE_ENDS[garment.sleeve]
    for arm in body.arms:
        canvas.paint(part, garment.fabric, *arm.panels(0, end, ease))
        if rolled:  # the thick cuff shows the pale wrong side of the cloth, which no middle sleeve does
            wrong_side = Fabric(blend(garment.fabric.ground, (255, 255, 255), 0.6))
            canvas.paint(part, wrong_side, *arm.panels(*ROLLED_CUFF, ease + 0.005))


def _bodice(body: Body, garment: Garment, hem: float, ease: float) -> Panel:
    right, left = (body.flank(side, COLLAR, hem, ease) for side in SIDES)
    scoop = [point for point in ellipse(0, 0.03, garment.neckline) if point.imag > 0]
    return body.panel([*right, *left[::-1], *(body.on_torso(point + COLLAR * 1j) for point in scoop)])


def _skirt(body: Body, garment: Garment, ease: float) -> Panel:
    """From the waist over the hips, and on past the outside of each leg."""
    edges = []
    for side, leg in zip(SIDES, body.legs, strict=True):
        clearance = leg.radii[0] + ease
        positions = (min(garment.hem, 1), garment.hem)
        past_leg = [leg.point(at) + side * (clearance + garment.flare * at / garment.hem) for at in positions]
        edges.append(body.flank(side, WAIST, -0.03, ease) + past_leg)
    return body.panel(edges[0] + edges[1][::-1])
