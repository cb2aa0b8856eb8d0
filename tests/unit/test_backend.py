"""Every private name that `lightning_rl.backend` uses, so that an upgrade which drops one fails here."""

import argparse
import operator
import pkgutil
import platform
import subprocess
import sys

import gymnasium as gym
import lightning
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.strategies import DDPStrategy
from torchrl.envs import GymWrapper

IMPORTED = """
torch:_foreach_norm torch:_foreach_lerp_ torch:_fused_adam_ torch:ops.aten._foreach_norm.Scalar
torch:ops.aten.add_.Tensor._schema.is_mutable torch._inductor:standalone_compile torch._subclasses:FakeTensor
torch._inductor.output_code:CompiledFxGraph.__call__ torch:Tensor._backward_hooks
sys:_current_frames torch:_foreach_add_ torch:ops.mkldnn._linear_pointwise.default
torch._dynamo torch.utils._pytree:tree_flatten torch.utils._pytree:tree_unflatten
torch.utils._python_dispatch:TorchDispatchMode torch.utils._python_dispatch:_disable_current_modes
torch.distributed._functional_collectives:all_reduce torch.distributed._functional_collectives:wait_tensor
lightning.pytorch.strategies.launchers:_SubprocessScriptLauncher lightning.pytorch.cli:LightningCLI._set_seed
lightning.pytorch.core.optimizer:_configure_optimizers lightning.pytorch.core.optimizer:_MockOptimizer
lightning.pytorch.trainer.call:_call_callback_hooks lightning.pytorch.trainer.call:_call_lightning_module_hook
lightning.pytorch.trainer.connectors.checkpoint_connector:_CheckpointConnector._parse_ckpt_path
lightning.pytorch.trainer.connectors.logger_connector:_LoggerConnector.should_update_logs
omegaconf.grammar_visitor:GrammarVisitor.visitInterpolation
torchrl.envs:Transform._step torchrl.envs:Transform._reset
ray._common.usage.usage_lib:get_cloud_from_metadata_requests ray._common.usage.usage_lib:usage_stats_enabled
ray._common.usage.usage_lib:set_usage_stats_enabled_via_env_var
ray._private.utils:set_sigterm_handler ray._private.utils:get_dashboard_dependency_error
ray._private.services:get_ray_address_from_environment ray._private.services:start_ray_process
ray._private.ray_constants:RAY_DISABLE_FAILURE_SIGNAL_HANDLER ray._private.ray_constants:ENABLE_RAY_CLUSTER
ray._private.ray_constants:NUM_REDIS_GET_RETRIES ray._private.ray_constants:PROCESS_TYPE_DASHBOARD
ray._private.node:Node.start_monitor ray._private.node:Node.start_log_monitor
ray._private.node:Node.start_api_server
"""


@pytest.mark.parametrize("path", IMPORTED.split())
def test_an_imported_name_exists(path):
    assert pkgutil.resolve_name(path) is not None


def typed_option():
    return LightningArgumentParser().add_argument("--x", type=int | None)


def stepped_optimizer():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step()
    return optimizer


HELD = {
    "_signal_connector.teardown _signal_connector._original_handlers _signal_connector.received_sigterm "
    "_logger_connector._first_loop_iter _checkpoint_connector _val_check_time_interval strategy._root_device "
    "fit_loop.epoch_loop._batches_that_stepped fit_loop.epoch_loop._should_check_val_fx "
    "fit_loop.epoch_loop.manual_optimization.optim_step_progress.total.completed": lambda: lightning.Trainer(
        logger=False, accelerator="cpu"
    ),
    "_check_on_train_epoch_end": lambda: EarlyStopping("x"),
    "_save_on_train_epoch_end": ModelCheckpoint,
    "_trainer": lightning.LightningModule,
    "_start_method _launcher _timeout _get_process_group_backend": DDPStrategy,
    "_actions _action_groups": LightningArgumentParser,
    "_typehint": typed_option,
    "_negative_number_matcher _option_string_actions": argparse.ArgumentParser,
    "_opt_called": stepped_optimizer,
    "_env": lambda: GymWrapper(gym.make("CartPole-v1")),
}


@pytest.mark.parametrize("names", HELD)
def test_an_object_has_the_attributes_that_we_read_or_set(names):
    operator.attrgetter(*names.split())(HELD[names]())


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc that trims")
def test_an_updates_temporaries_are_not_faulted_in_again():
    code = """
import resource, numpy as np
from lightning_rl.backend.allocator import keep_freed_memory
def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(20):
        sum([np.ones(2**15) for _ in range(20)])
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
print(faults(), keep_freed_memory() or faults())
"""
    without, kept = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    assert kept < without / 5
