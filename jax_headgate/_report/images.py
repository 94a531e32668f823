"""The report's sections that lay effects and attention over images.

Each image is in the page once, as a rule of its style. An overlay is a PNG with one pixel for each patch.
"""

import base64
import io

import numpy as np

from .._scores import Scores, Section
from .._scores.over_images import attention_over_images, effects_over_images

_TEMPLATE = """
{% for caption, key, overlays in groups %}
<p class="hint">{{ caption }}. {{ key | unbroken }}</p>
<div class="overlays">
{% for title, note, image, png in overlays %}
<figure><div><span class="{{ image }}"></span>
<img src="data:image/png;base64,{{ png }}" alt="{{ caption }}: {{ title }}"></div>
<figcaption><b>{{ title }}</b><br>{{ note }}</figcaption></figure>
{% endfor %}
</div>
{% endfor %}
"""
_STYLE = """
.overlays { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(13rem, 42%), 1fr)); gap: 1rem; }
.overlays figure { margin: 0; overflow-wrap: anywhere; }
.overlays div { position: relative; background: #eee; print-color-adjust: exact; }
.overlays span { position: absolute; inset: 0; background-size: 100% 100%; filter: grayscale(1); opacity: 0.75; }
.overlays img { position: relative; display: block; width: 100%; image-rendering: pixelated; }
"""


def image_sections(scores: Scores) -> list[Section]:
    sections: list[Section] = []
    classes: dict[str, str] = {}
    for heading, found in (
        ("Effects over the image", effects_over_images(scores)),
        ("Attention over the image", attention_over_images(scores)),
    ):
        groups = []
        rules = [] if sections else [_STYLE]  # The first section brings the style that both use.
        for overlays in found:
            shown = []
            for each in overlays.each:
                if each.jpeg is not None and each.jpeg not in classes:
                    classes[each.jpeg] = f"image-{len(classes)}"
                    rules.append(_background(classes[each.jpeg], each.jpeg))
                shown.append((each.title, each.note, classes.get(each.jpeg or "", ""), _png(overlays.colours(each))))
            groups.append((overlays.caption, overlays.key, shown))
        if groups:
            sections.append(Section(heading, _TEMPLATE, {"groups": groups}, "\n".join(rules)))
    return sections


def _background(name: str, jpeg: str) -> str:
    # Styles are not escaped, and a stored run may hold anything. Encoding it afresh leaves only base 64.
    encoded = base64.b64encode(base64.b64decode(jpeg)).decode()
    return f".{name} {{ background-image: url(data:image/jpeg;base64,{encoded}); }}"


def _png(colours: np.ndarray) -> str:
    from PIL import Image

    Image.fromarray(colours).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()
