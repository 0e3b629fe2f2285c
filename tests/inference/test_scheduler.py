"""The scheduler and the block manager, against a cache that stores what each slot has seen."""

from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_mm.inference._blocks import BlockManager
from mindspeed_mm.inference._requests import Images
from mindspeed_mm.inference._scheduler import Scheduler
from mindspeed_mm.inference._sequence import SequenceState

requests = st.fixed_dictionaries(
    {
        "prompt": st.lists(st.integers(0, 1), min_size=1, max_size=12),  # many share a prefix
        "image": st.sampled_from([None, b"cat", b"dog"]),
        "new": st.integers(1, 8),
        "drafts": st.integers(0, 3),
        "arrives": st.integers(0, 12),
        "cancelled": st.none() | st.integers(0, 20),
    }
)


class Simulation:
    def __init__(self, scheduler):
        self.scheduler, self.slots, self.live, self.ended = scheduler, {}, {}, 0

    def add(self, request):
        place = len(request["prompt"]) // 2
        images = request["image"] and Images({}, (place,), request["image"])
        sequence = SequenceState(list(request["prompt"]), images)
        self.live[sequence] = request
        self.scheduler.add(sequence)

    def end(self, sequence):
        self.scheduler.remove(sequence)
        del self.live[sequence]
        self.ended += 1

    def slot(self, sequence, position):
        block, offset = divmod(position, self.scheduler.blocks.block_size)
        return sequence.blocks[block], offset

    @staticmethod
    def content(sequence, position):
        """What a key depends on."""
        seen = sequence.images and sequence.images.token_indices[0] <= position
        return sequence.tokens[: position + 1], sequence.images.digest if seen else None

    def step(self):
        chunks = self.scheduler.schedule()
        assert bool(chunks) == bool(self.live)
        assert len(self.scheduler.running) <= self.scheduler.max_batch_size
        assert sum(c.stop - c.start for c in chunks) <= self.scheduler.max_batch_tokens
        rows = [sequence.state_row for sequence in self.scheduler.running]
        assert len(set(rows) & set(range(self.scheduler.max_batch_size))) == len(rows)
        for sequence, start, stop in chunks:
            assert start < stop
            wanted = self.live[sequence]["drafts"] if stop == len(sequence.tokens) else 0
            for position in range(start, stop + self.scheduler.reserve_drafts(sequence, wanted)):
                written = self.content(sequence, position) if position < stop else "a wrong draft"
                self.slots[self.slot(sequence, position)] = written
        for sequence, _, stop in chunks:
            for position in range(stop):
                assert self.slots[self.slot(sequence, position)] == self.content(sequence, position)
        for sequence, _, stop in chunks:
            self.scheduler.mark_computed(sequence, stop)
            request = self.live[sequence]
            if stop == len(sequence.tokens):
                sequence.tokens.append(sum(sequence.tokens) % 2)
            if len(sequence.tokens) == len(request["prompt"]) + request["new"]:
                self.end(sequence)


@settings(max_examples=150)
@given(
    st.lists(requests, min_size=1, max_size=8),
    st.integers(1, 5),
    st.integers(0, 6),
    st.integers(1, 5),
    st.integers(1, 24),
)
def test_every_request_ends_on_its_own_keys_and_no_block_leaks(
    requests, block_size, spare_blocks, batch_size, batch_tokens
):
    longest = max(len(request["prompt"]) + request["new"] for request in requests)
    blocks = BlockManager(-(-longest // block_size) + spare_blocks, block_size)
    simulation = Simulation(Scheduler(blocks, batch_size, batch_tokens))
    # The oldest request gains a token in every step.
    for now in range(13 + len(requests) * longest):
        for request in requests:
            if request["arrives"] == now:
                simulation.add(request)
        for sequence in [
            s for s, request in simulation.live.items() if request["cancelled"] == now
        ]:
            simulation.end(sequence)
        simulation.step()
        held = {block for sequence in simulation.live for block in sequence.blocks}
        assert len(held) + blocks.num_free == blocks.num_blocks
    assert simulation.ended == len(requests)
    assert blocks.num_free == blocks.num_blocks


def test_a_full_cache_evicts_the_end_of_the_oldest_prefix():
    blocks = BlockManager(5, 2)

    def run(tokens):
        sequence = SequenceState(tokens)
        assert blocks.admit(sequence)
        found, sequence.computed = sequence.computed, len(tokens)
        blocks.publish(sequence)
        blocks.release(sequence)
        return found

    assert [run([1, 2, 3, 4]), run([5, 6, 7, 8]), run([9, 9, 9])] == [0, 0, 0]
    assert run([5, 6, 7, 8, 0]) == 4
    assert run([1, 2, 3, 4, 0]) == 2
