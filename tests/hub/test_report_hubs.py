"""Several hubs keep one index for the report."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from histories import lost, of_fault, report, store


@pytest.mark.parametrize("new_hub", [pytest.param("postgres", marks=pytest.mark.peer)], indirect=True)
def test_hubs_that_index_at_once_count_each_event_once(new_hub):
    with ThreadPoolExecutor() as pool:
        hubs = list(pool.map(lambda hub: hub.start(), [new_hub(), new_hub()]))
        for count in range(1, 6):
            events = [(10 * count, of_fault("opened")), (10 * count + 1, of_fault("cleared"))]
            store(hubs[0], **{f"gpu{number}": events for number in range(50)})
            assert list(map(lost, pool.map(report, hubs))) == [{"xid-79": 50 * count}] * 2
