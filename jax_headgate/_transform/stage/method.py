"""`Method`: the arguments of an `Experiment` that say how a function's heads are ablated."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from ..._ablations import Ablation, all_ablations
from ..._parts import HEADS_ONLY, Layout, Selection
from .staged import StagedFunction


@dataclass(frozen=True)
class Method:
    ablation: Ablation
    restore: bool
    tie: bool
    """Whether layers that share their weights share one row of gates."""
    dtype: str = "float32"
    """With `"bfloat16"`, reruns multiply only the changes."""
    masked: bool = False
    reference_settings: Mapping[str, object] = field(default_factory=dict, hash=False)
    """What a stored run records of any arrays that take the place of means."""

    def layout(self, staged: StagedFunction) -> Layout:
        """Return the rows of gates. A row of tied layers has the name of the first of them."""
        layout = staged.traced.layout
        if not self.tie:
            return staged.traced.edges or layout
        return Layout(tuple(layer for layer in layout.layers if layer.shares is None))

    def named_rows(self, staged: StagedFunction) -> Layout:
        """Return every row of the trace, under the name that the user knows. Tied layers have that of the first."""
        layers = staged.traced.layout.layers
        if not self.tie:
            return staged.traced.layout
        return Layout(tuple(layer if layer.shares is None else layers[layer.shares] for layer in layers))

    def settings(self, staged: StagedFunction) -> dict[str, object]:
        """Return what a stored run records of the function and the method."""
        settings = {"function": staged.name, **self.ablation.settings(), "masked": self.masked}
        if staged.selection is not None and staged.selection != HEADS_ONLY:
            settings["parts"] = list(staged.selection.names)
        if self.dtype != "float32":
            settings["dtype"] = self.dtype
        if self.restore:
            settings["restore"] = True
        if self.tie:
            settings["tie"] = True
        return settings | dict(self.reference_settings)

    def with_reference(self, settings: Mapping[str, object]) -> "Method":
        return replace(self, reference_settings=settings)

    def check_selection(self, selection: Selection | None) -> None:
        if self.tie and selection not in (None, HEADS_ONLY):
            raise ValueError("`tie=True` ties only heads, so it cannot be used with other parts: leave it out")

    def check_arguments(self, counterfactual: object, templates: object) -> None:
        """Refuse an argument that the ablation needs and lacks, or that it would ignore."""
        uses: dict[str, tuple[object, Callable[[Ablation], bool]]] = {
            "counterfactual": (counterfactual, lambda each: each.needs_counterfactuals),
            "templates": (templates, lambda each: each.by_template),
        }
        for name, (value, is_used_by) in uses.items():
            if value is None and is_used_by(self.ablation):
                raise ValueError(f"ablation={self.ablation.name!r} needs `{name}`")
            if value is not None and not is_used_by(self.ablation):
                wanted = " or ".join(repr(each.name) for each in all_ablations().values() if is_used_by(each))
                raise ValueError(
                    f"ablation={self.ablation.name!r} would ignore `{name}`; did you mean ablation={wanted}?"
                )
