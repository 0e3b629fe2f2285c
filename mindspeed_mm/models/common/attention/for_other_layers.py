"""What a layer outside this package needs to go through the attention route. Internal."""

from ._inputs import Call as Call
from ._inputs import check_layout as check_layout
from ._inputs import swapped as swapped
from ._masks import checked_bounds as checked_bounds
from ._masks import note_masks as note_masks
from ._output import OutputProjection as OutputProjection
from ._projections import projection_by_heads as projection_by_heads
from ._structure import compare_structure as compare_structure
