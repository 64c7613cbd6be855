import msgspec

from nodevet.checks.notes import Notes


def growth(notes, *readings):
    return [notes.growth("port", "errors", value, now, 100) for now, value in readings]


def test_a_rise_counts_for_one_window():
    notes = Notes()
    assert growth(notes, (0, 500), (10, 503), (60, 507), (111, 507), (161, 507)) == [0, 3, 7, 4, 0]
    assert not notes.rises


def test_a_reset_counts_for_nothing():
    assert growth(Notes(), (0, 500), (10, 502), (20, 0), (30, 1)) == [0, 2, 2, 3]


def test_a_rise_over_a_long_gap_is_shared_out():
    assert growth(Notes(), (0, 0), (1000, 50), (9000, 51)) == [0, 5, 1]


def test_frequent_readings_keep_little():
    notes = Notes()
    assert 980 <= growth(notes, *((tick / 10, tick) for tick in range(5000)))[-1] <= 1000
    assert len(notes.rises["port"]["errors"]) <= 61


def test_rises_outlive_a_restart_but_only_what_was_seen_outlives_a_reboot():
    before = Notes(seen={"port": ""})
    growth(before, (0, 0), (10, 5))
    notes = msgspec.json.decode(msgspec.json.encode(before), type=Notes)
    assert growth(notes, (20, 5)) == [5]
    notes.rebooted()
    assert growth(notes, (1, 9)) == [0]
    assert notes.missing({"other"}) == ["port"]


def test_forgetting_a_subject():
    notes = Notes(seen={"port": "", "other": ""})
    growth(notes, (0, 0), (10, 5))
    notes.forget("port")
    assert (growth(notes, (20, 5)), notes.missing(())) == ([0], ["other"])
