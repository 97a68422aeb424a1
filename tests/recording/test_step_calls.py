import weakref

from perfkit.recording.step_calls import StepCalls


class Every:
    def __init__(self, steps):
        self.steps, self.called = steps, []

    def __call__(self, step):
        self.called.append(step)
        return step + self.steps


def test_each_listener_is_called_when_it_is_due_and_all_are_on_request():
    calls = StepCalls()
    calls.listeners += [often := Every(2), rarely := Every(100)]
    for step in range(1, 9):
        if step == 6:
            calls.call_at_next_step()
        if step >= calls.due_step:
            calls.call(step)
    assert (often.called, rarely.called) == ([1, 3, 5, 6, 8], [1, 6])


def test_clearing_the_listeners_lets_go_of_them():
    calls = StepCalls()
    calls.listeners.append(Every(1))
    listener = weakref.ref(calls.listeners[0])
    calls.call(1)
    calls.listeners.clear()
    assert listener() is None
