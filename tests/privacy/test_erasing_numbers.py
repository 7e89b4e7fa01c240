"""A number is found by its value, however it was stored."""

from decimal import Decimal

import msgpack
import numpy as np
import pytest

from flowstate.edge import Replica

SAME = [483920, 483920.0, Decimal("483920.00"), np.float32(483920), [{"pin": 483920.0}], msgpack.packb([483920.0])]
OTHERS = [483920.5, 4839200.0, -483920.0, 1483920, float("inf"), Decimal("NaN"), True]


@pytest.mark.parametrize("text", ["483920", "483920.0"])
def test_a_number_is_erased_in_each_of_its_types_and_no_other_number_is(text):
    with Replica(":memory:") as replica:
        flow = replica.flow("f")
        flow.update({f"same {n}": one for n, one in enumerate(SAME)} | {f"other {n}": v for n, v in enumerate(OTHERS)})
        erased = {record.path for record in flow.erase(text).records}
        assert erased == {(f"same {n}",) for n in range(len(SAME))}
        assert set(flow.get()) == {f"other {n}" for n in range(len(OTHERS))}
