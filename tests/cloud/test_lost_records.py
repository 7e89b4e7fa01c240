"""Records that a revoked key kept from the aggregator, on SQLite and on PostgreSQL alike."""

import pytest
from raw_nodes import hand_over

from flowstate.edge import Evicted, Increment


def test_a_members_are_waited_for_and_the_revoked_keys_own_are_erased(shared):
    x, a, keeper = shared.device("x", may_erase=True), shared.device("a"), shared.device("keeper")
    shared.first.revoke("x")
    keeper.flow("f").update({"paid": Increment(100), "note": "long " * 9000})
    hand_over(keeper, x, "f")
    x.flow("f").update({"paid": Increment(10)})
    x.flow("f").erase(everything=True)
    hand_over(x, a, "f")
    a.flow("f").update({"paid": Increment(1)})
    a.sync()
    for aggregator in shared.first, shared.second:
        with pytest.raises(Evicted, match="a revoked key erased"):
            aggregator.flow("f").get()
    keeper.sync()
    a.sync()
    for holder in shared.first, shared.second, a, keeper:
        assert holder.flow("f").get().to_dict() == {"paid": 101, "note": "long " * 9000}
        holder.verify()
