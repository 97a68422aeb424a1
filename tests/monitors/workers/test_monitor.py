from perfkit.monitors.workers.monitor import period_for


def test_workers_are_looked_at_often_while_one_is_young_or_they_are_many():
    assert period_for([0.1]) == period_for([600, 0.1]) == period_for([600] * 64) == 0.25
    assert period_for([0.1]) < period_for([20]) < period_for([600]) == period_for([6000])


def test_the_first_workers_are_noticed_within_a_second():
    assert period_for([]) <= 1
