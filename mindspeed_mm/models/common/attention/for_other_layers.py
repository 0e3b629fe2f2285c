"""What a layer outside this package needs to go through the attention route. Internal."""

from ._inputs import Call as Call
from ._inputs import check_layout as check_layout
from ._inputs import swapped as swapped
from ._masks import Scores as Scores
from ._masks import build_mask as build_mask
from ._masks import note_masks as note_masks
from ._output import OutputProjection as OutputProjection
from ._structure import compare_structure as compare_structure
