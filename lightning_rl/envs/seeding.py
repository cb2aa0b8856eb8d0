"""Independent seeds from one."""

import hashlib

#: Every simulator accepts seeds below this, with room to add a copy's index.
SEEDS = 2**30
# The streams of a seed. A changed number changes what every seed gives.
TRAINING, REPLAY, EVALUATION, GLOBALS, IMPORTANCE, DATASET, CONTEXT = range(7)
REPORTING, RECORDING = 100, 2000


def derive_seed(*keys: int) -> int:
    # Every episode needs one, and numpy's SeedSequence takes as long as two CartPole steps.
    digest = hashlib.blake2b(b" ".join(b"%d" % key for key in keys), digest_size=4).digest()
    return int.from_bytes(digest, "little") % SEEDS
