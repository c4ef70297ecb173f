import pickle

from launcher import Refusal
from launcher.launch.exit_status import ExitStatus


def test_a_refusal_with_a_plain_message_passes_between_processes_and_nodes():
    error = pickle.loads(pickle.dumps(Refusal("Two classes are needed.")))
    received = ExitStatus.from_json(ExitStatus.of(error, "Rank 1").to_json())
    assert str(error) == str(Refusal(*received.problems)) == "Two classes are needed."
    assert [problem.rule for problem in received.problems] == [""]
