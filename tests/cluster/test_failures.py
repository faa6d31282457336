"""Which of several ranks' failures the launcher names."""

from plait.cluster._launching.failures import Certainty, Failure, failure_at_exit, likelier_cause

GAVE_UP = Failure(0, 1, "failed in step()", Certainty.REPORTED)


def test_a_killed_rank_is_named_although_another_noticed_first():
    cause = likelier_cause(GAVE_UP, failure_at_exit(1, -9, announced=False))
    assert cause[:3] == (1, 137, "was killed by SIGKILL, perhaps for lack of memory")


def test_a_rank_that_gave_up_stays_the_cause_and_its_own_exit_code_counts():
    def leaving(rank):
        return Failure(rank, 7, "exited with code 7", Certainty.REPORTED)

    assert likelier_cause(GAVE_UP, leaving(1)) == GAVE_UP
    assert likelier_cause(GAVE_UP, leaving(0))[:3] == (0, 7, "failed in step()")


def test_a_rank_that_slipped_away_is_named_and_not_the_one_that_mpi_aborted():
    slipped, aborted = failure_at_exit(2, 0, announced=False), failure_at_exit(0, 14, False)
    assert likelier_cause(slipped, aborted).rank == likelier_cause(aborted, slipped).rank == 2
    assert failure_at_exit(2, 0, announced=True) is None
