from perfkit.monitors.workers.memory import Reading, WorkersMemory


def readings(size_bytes, *, workers=1, cost_s=0.005, for_s=600):
    """When each reading was made, with a tick every quarter of a second."""
    now_s, times_s = [0.0], []

    def read(pid):
        times_s.append(now_s[0])
        now_s[0] += cost_s
        return Reading(int(size_bytes(now_s[0])), 10**10)

    memory = WorkersMemory(read, lambda: now_s[0])
    for pid in range(workers):
        memory.watch(pid)
    while now_s[0] < for_s:
        now_s[0] += 0.25
        memory.read_next()
    return times_s, memory


def test_a_worker_that_does_not_grow_is_soon_left_alone():
    assert len(readings(lambda _: 3e7)[0]) < 10


def test_one_that_grows_is_read_often_enough_to_show_it_in_seconds():
    assert len(readings(lambda seconds: 4e7 * seconds, for_s=5)[0]) >= 8


def test_many_large_workers_are_read_in_a_small_share_of_the_time():
    times_s, memory = readings(lambda seconds: 1e8 * seconds, workers=16, cost_s=0.2, for_s=3600)
    assert 0.2 * len(times_s) < 0.005 * 3600
    assert memory.total_bytes > 0


def test_those_not_read_yet_count_as_the_rest_and_one_that_has_ended_does_not():
    now_s = [0.0]
    memory = WorkersMemory({1: Reading(50, 99)}.get, lambda: now_s[0])
    for pid in (1, 2, 3):
        memory.watch(pid)
    now_s[0] = 0.3
    memory.read_next()
    assert memory.total_bytes == 150
    assert memory.read_next() is None
    assert memory.total_bytes == 100
