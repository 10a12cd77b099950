"""The map in which probes keep facts about the job's objects."""

import gc

from distdebug.probes.weak import WeakIdMap


class AlwaysEqual:
    def __eq__(self, other):
        return True

    __hash__ = None


def test_keys_are_told_apart_by_identity():
    first, second, facts = AlwaysEqual(), AlwaysEqual(), WeakIdMap()
    facts[first] = 1
    assert (first in facts, second in facts, facts.get(second, 0)) == (True, False, 0)
    facts[second], facts[first] = 2, 3
    assert list(facts.values()) == [3, 2]


def test_an_entry_goes_with_its_key():
    plain, in_cycle, facts = AlwaysEqual(), AlwaysEqual(), WeakIdMap()
    in_cycle.itself = in_cycle
    facts.update([(plain, 1), (in_cycle, 2)])
    del plain, in_cycle
    gc.collect()
    assert len(facts) == 0
