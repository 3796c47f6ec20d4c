from hypothesis import given
from hypothesis import strategies as st

from corral.protocol.sent_images import SentImages
from corral.protocol.wire import Image, Submit

# Together more than a link remembers, and the last is so by itself.
IMAGES = [Image(str(size), 0, 1, 1, bytes(size * 2**20)) for size in (1, 20, 25, 30, 65)]


@given(st.lists(st.lists(st.integers(0, 4), max_size=4), max_size=12))
def test_every_file_arrives_whatever_was_sent_before(requests):
    gateway, worker = SentImages(), SentImages()
    for numbers in requests:
        submit = Submit([1], 1, images=tuple(IMAGES[number] for number in numbers))
        assert worker.restore(gateway.strip(submit)) == submit


def test_a_file_is_sent_once_for_all_its_answers():
    gateway, submit = SentImages(), Submit([1], 1, images=(IMAGES[0], IMAGES[0]))
    sent = [image.data for _ in range(2) for image in gateway.strip(submit).images]
    assert list(map(bool, sent)) == [True, False, False, False]
