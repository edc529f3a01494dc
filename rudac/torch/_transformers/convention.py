"""What a switched model expects of its attention function, which it keeps in its config.

transformers has two conventions. Under "sdpa" a mask is boolean, and where there is none the module says whether it is
causal. Under "eager" a mask is added to the scores, and where there is none every key is seen. A model may rely on
either, so a switched one keeps the convention that it had.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

#: The name of the implementation, as in `attn_implementation="rudac"`.
NAME = "rudac"
#: The keywords that change the scores, where a function heeds them. `s_aux` holds the sinks.
SCORE_OPTIONS = frozenset({"scaling", "position_bias", "softcap", "s_aux"})

#: The attention modules whose tokens `cu_seq_lens_q` counts.
Packing = Literal["none", "causal", "all"]


@dataclass(frozen=True)
class Convention:
    """How the modules that share one config call their attention function. Pickled models hold these fields by name."""

    #: The model's own function under the convention of "eager", and None under that of "sdpa".
    eager: Callable[..., tuple[Tensor, Tensor]] | None = None
    #: The `SCORE_OPTIONS` that apply. A model passes all its keywords down, and the others are for other layers.
    options: frozenset[str] = SCORE_OPTIONS
    packed: Packing = "causal"
    #: Whether a causal mask may be left out under "sdpa".
    implicit_masks: bool = True
    #: Whether a boolean mask counts as 0 and 1, as it does in a model that was loaded with "eager".
    adds_booleans: bool = False


#: For a config in which the name was simply assigned, so that no code was examined. It gets the masks of "eager", which
#: any model understands.
UNCHECKED = Convention()


class Implementation(str):
    """The name "rudac" in a config. It takes its convention along wherever the config is copied or pickled."""

    convention: Convention

    def __new__(cls, convention: Convention) -> "Implementation":
        name = super().__new__(cls, NAME)
        name.convention = convention
        return name


def convention_of(config: object) -> Convention:
    name = getattr(config, "_attn_implementation", None)
    return name.convention if isinstance(name, Implementation) else UNCHECKED
