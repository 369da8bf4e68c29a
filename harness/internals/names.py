"""The one table of the private names that the harness relies on, by the feature that needs them."""

from importlib import import_module
from importlib.metadata import version
from types import ModuleType
from typing import Any

from harness.notices import notice

# What is lost without each feature, and its names. Each starts at a package, or at an object that the caller gives.
TABLE: dict[str, tuple[str, str]] = {
    "core": (
        "this Trainer is Lightning's own, without the precision modes, speed-ups and health checks",
        """
        torch._foreach_add_ torch._foreach_copy_ torch._foreach_mul_ torch._foreach_zero_ torch._amp_update_scale_
        torch._amp_foreach_non_finite_check_and_unscale_ torch.Tensor._backward_hooks torch.Tensor._values
        torch.Tensor._post_accumulate_grad_hooks torch.UntypedStorage._cdata torch.ops.aten.mm.default._schema
        torch.utils._python_dispatch.TorchDispatchMode torch._C._current_autograd_node
        module._automatic_optimization layer._buffers module._current_fx_name module._dtype
        trainer.precision_plugin._after_closure trainer.precision_plugin._clip_gradients trainer._logger_connector
        trainer._checkpoint_connector._parse_ckpt_path trainer._signal_connector trainer.fit_loop._can_stop_early
        trainer.fit_loop._combined_loader trainer.fit_loop._data_fetcher trainer.fit_loop._should_accumulate
        trainer.fit_loop._skip_backward trainer.fit_loop.epoch_loop._batches_that_stepped
        trainer.fit_loop.epoch_loop._build_kwargs trainer.fit_loop.epoch_loop._on_before_fetch
        trainer.fit_loop.epoch_loop._results trainer.fit_loop.epoch_loop._update_learning_rates
        lightning.pytorch.utilities.CombinedLoader._load_state_dicts
        """,
    ),
    "autocast": (
        "autocast follows torch's own rules",
        """
        torch._C._dispatch_get_all_op_names torch._C._dispatch_has_kernel_for_dispatch_key
        torch._C._ExcludeDispatchKeyGuard torch.library.Library._destroy
        """,
    ),
    "update": (
        "the optimizer is stepped by its own code",
        """
        optimizer._optimizer_step_pre_hooks optimizer._optimizer_step_post_hooks
        torch.optim.optimizer._global_optimizer_pre_hooks torch.optim.optimizer._global_optimizer_post_hooks
        """,
    ),
    "loop": (
        "Lightning's loop keeps its own waits and overhead",
        """
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor trainer.fit_loop.epoch_loop._results._forked_name
        trainer.fit_loop.epoch_loop._results._extract_batch_size trainer._logger_connector._first_loop_iter
        trainer._logger_connector._current_fx
        """,
    ),
    "ddp": (
        "DDP keeps its own overhead",
        """
        trainer.strategy._setup_model trainer.strategy._ddp_kwargs torch._utils._flatten_dense_tensors
        torch._utils._unflatten_dense_tensors torch.nn.parallel.DistributedDataParallel._distributed_broadcast_coalesced
        """,
    ),
    "replay": (
        "nothing is replayed or compiled",
        """
        layer._call_impl layer._compiled_call_impl module._compiler_ctx module._on_before_batch_transfer
        layer._modules layer._parameters layer._forward_hooks layer._forward_pre_hooks layer._backward_pre_hooks
        torch.nn.modules.module._has_any_global_hook torch.Tensor._version torch.autograd._engine_run_backward
        torch.autograd._is_checkpoint_valid torch.autograd.forward_ad._current_level torch._C._current_graph_task_id
        torch._C._autograd._get_current_graph_task_keep_graph torch._C._autograd._top_saved_tensors_default_hooks
        torch._C._are_functorch_transforms_active torch._C._len_torch_dispatch_stack torch._C._storage_Use_Count
        torch._C._construct_storage_from_data_pointer torch._functorch.config.force_non_lazy_backward_lowering
        torch._dynamo.run torch._dynamo.reset_code torch._dynamo.utils.guard_failures torch._dynamo.exc.Unsupported
        torch._dynamo.config.skip_nnmodule_hook_guards torch._dynamo.config.skip_guards_on_constant_func_defaults
        torch._dynamo.config.skip_tensor_guards_with_matching_dict_tags torch._dynamo.config.specialize_float
        torch._dynamo.config.use_recursive_dict_tags_for_guards torch._dynamo.config.trace_numpy
        torch._dynamo.config.optimize_ddp torch._dynamo.config.suppress_errors torch._dynamo.config.recompile_limit
        torch._dynamo.side_effects.SideEffects.should_allow_side_effects_in_hop torch._dynamo.utils.run_node
        torch._dynamo.config.allow_rnn torch._dynamo.maybe_mark_dynamic torch.ops.higher_order.tag_activation_checkpoint
        torch._dynamo.config.accumulated_recompile_limit torch._dynamo.source.GlobalSource
        torch._dynamo.output_graph.OutputGraph.install_global_by_id torch._dynamo.variables.VariableTracker.build
        torch._dynamo.variables.ConstantVariable torch._dynamo.variables.TorchInGraphFunctionVariable
        torch._dynamo.variables.TensorVariable._method_register_hook torch._dynamo.variables.misc.RandomVariable
        torch._dynamo.variables.builder.VariableBuilder._wrap torch._dynamo.variables.misc.LoggingLoggerVariable
        torch._dynamo.variables.misc.PythonModuleVariable.call_obj_hasattr
        torch._dynamo.variables.functions.WrapperUserFunctionVariable.self_args
        torch._dynamo.variables.higher_order_ops.AutogradFunctionApplyVariable.trace_backward_graph
        """,
    ),
    "cuda graphs": (
        "nothing is replayed",
        """
        torch._C._cuda_clearCublasWorkspaces torch._C._cuda_endAllocateToPool torch.cuda.memory._snapshot
        torch._C._accelerator_setAllocatorSettings
        """,
    ),
    "resuming": (
        "Lightning's own restart takes the place of exact resuming",
        """
        trainer._checkpoint_connector._loaded_checkpoint trainer._logger_connector._callback_metrics
        trainer.fit_loop._load_combined_loader_states trainer.fit_loop._last_train_dl_reload_epoch
        trainer.fit_loop._restarting trainer.fit_loop.epoch_loop._skip_next_val
        """,
    ),
    "exact evaluation": (
        "evaluation on several devices may count a sample twice",
        """
        trainer.test_loop._max_batches trainer.test_loop._evaluation_step trainer.test_loop._store_dataloader_outputs
        lightning.pytorch.loops._EvaluationLoop._is_sequential metric._reductions metric._computed metric._forward_cache
        lightning.pytorch.trainer.connectors.logger_connector.result._ResultMetric
        lightning.pytorch.trainer.connectors.logger_connector.result._Sync
        """,
    ),
    "redealing": (
        "batches keep their size on another number of devices",
        "trainer._data_connector._prepare_dataloader",
    ),
    "micro-batches": (
        "a batch cannot be split",
        """
        trainer.fit_loop.epoch_loop.automatic_optimization._make_zero_grad_fn metric._to_sync
        metric._forward_cache torch._C._distributed_c10d.FakeWork
        """,
    ),
    "sharding": (
        "nothing can be sharded",
        """
        strategy._data_parallel_size strategy._tensor_parallel_size trainer._accelerator_connector._layer_sync
        torch.distributed.tensor.DTensor._local_tensor torch.distributed._composable_state._module_state_mapping
        torch.distributed.fsdp.FSDPModule._get_fsdp_state trainer._signal_connector._sigterm_notifier_fn
        torch.Tensor._base
        torch.distributed.fsdp._fully_shard._fsdp_state.FSDPState._root_post_backward_final_callback
        layer._forward_pre_hooks_with_kwargs
        """,
    ),
    "spawning": (
        "the summary does not come back from spawned processes",
        "trainer.strategy.launcher._wrapping_function trainer.strategy.launcher._recover_results_in_main_process",
    ),
}
# Each is only set, defined or looked for, so its loss breaks nothing.
HARMLESS = """
_opt_called _wrapped_by_lr_sched _step_supports_amp_scaling _orig_mod _torchdynamo_orig_callable _worker_loop _target
_data _sync _iterator _flattened _get_file_writer _defaults_from_env_vars _MultiProcessingLauncher
_device_mesh _state_ctx __composable_api _checkpoint_context_fn
"""
_OWNERS = {"torch": "torch", "layer": "torch", "optimizer": "torch", "metric": "torchmetrics"}
_ABSENT = object()


def find(name: str) -> Any:
    """None if it is missing, for what a module needs in order to be imported."""
    return None if (found := _resolve(name, {})) is _ABSENT else found


def _resolve(name: str, roots: dict[str, Any]) -> Any:
    path, *rest = name.split(".")
    try:
        found = roots[path] if path in roots else import_module(path)
        for part in rest:
            path = f"{path}.{part}"
            unimported = isinstance(found, ModuleType) and not hasattr(found, part)
            found = import_module(path) if unimported else getattr(found, part)
    except (ImportError, AttributeError):
        return _ABSENT
    return found


def available(feature: str, **roots: Any) -> bool:
    """Ask before touching any of the feature's names. If one is missing, a notice says so."""
    (loss, names), roots = TABLE[feature], roots | {"layer": roots.get("module")}
    if name := next((name for name in names.split() if _resolve(name, roots) is _ABSENT), None):
        owner = _OWNERS.get(name.partition(".")[0], "lightning")
        notice(
            f"{owner} {version(owner)} lacks {name}, which the harness relies on, so {loss}. "
            f"Upgrade harness, or install a version of {owner} that it supports."
        )
    return name is None
