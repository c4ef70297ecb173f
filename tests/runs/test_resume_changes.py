"""Which changes of the config a resume accepts, reports or refuses."""

from launcher.config.schema import Config
from launcher.runs.resume import carry_over


def reported(earlier, config):
    messages = []
    carry_over(earlier, config, messages.append)
    return [message.split()[0] for message in messages]


def test_tf32_false_and_null_are_both_off():
    assert reported(Config(tf32=False), Config()) == []
    assert reported(Config(tf32=True), Config()) == ["tf32"]


def test_the_memory_of_simulated_gpus_may_change():
    assert reported(Config(), Config(simulated_memory_gb=1.0)) == []
