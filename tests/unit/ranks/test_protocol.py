from hypothesis import given
from hypothesis import strategies as st

from properties import seeded
from rankwise.ranks.protocol import TaskMessage, frame, unframe


@seeded
@given(st.lists(st.binary(), max_size=5), st.integers(1, 40))
def test_messages_survive_any_chunking(payloads, size):
    stream, inbox, received = b"".join(frame(TaskMessage(payload)) for payload in payloads), bytearray(), []
    for start in range(0, len(stream), size):
        inbox += stream[start : start + size]
        received += [note.payload for note in unframe(inbox)]
    assert received == payloads
