"""Shared by the tests of the VAE."""

from tests.support.helpers import weights

BRIEF = (
    "--steps 120 --data.warmup_steps 40 --data.buffer_size 100 --model.hidden [8] --model.batch_size 8 "
    "--ratio.updates_per_step 0.1 --vae.hidden [8] --vae.batch_size 8 --vae.first_updates 3 --vae.updates 2 "
    "--vae.every 40 --eval.episodes 1 --eval.every 120"
)


def encoder_of(source):
    return {name: part.clone() for name, part in weights(source).items() if ".preprocess.encoder." in name}
