from app.errors import InputError, TransientError
from app.tracking.events import Saved
from app.workers.mailbox import Mailbox


def test_restarts_are_counted_since_the_last_checkpoint():
    mailbox = Mailbox(max_restarts=2)
    for events in ([], [], [Saved(5, "manifest", 1, 1)], [], []):
        orders = mailbox.post(mailbox.begin_attempt(), 0, events, TransientError("lost a peer"))
        assert (orders.broken, orders.failure) == (True, None)
    assert mailbox.post(mailbox.begin_attempt(), 0, [], None).failure
    assert "2 restarts with no new checkpoint. The last cause: lost a peer" in str(
        mailbox.collect(False, False).failure
    )


def test_a_rank_of_an_earlier_attempt_is_told_to_end_and_is_not_heard():
    mailbox = Mailbox(max_restarts=2)
    earlier, current = mailbox.begin_attempt(), mailbox.begin_attempt()
    assert mailbox.post(earlier, 0, [Saved(5, "manifest", 1, 1)], InputError("stale")).broken
    assert not mailbox.post(current, 0, [], None).broken
    news = mailbox.collect(False, False)
    assert (news.events, news.failure) == ([], None)
