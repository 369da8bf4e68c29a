"""The private names of torch and Lightning that the harness relies on."""

import operator

import lightning as L
import pytest
import torch

from tests import subjects

TRAINER = """
fit_loop._should_accumulate fit_loop._combined_loader fit_loop.on_advance_end fit_loop.epoch_progress.increment_by
fit_loop.epoch_loop._build_kwargs fit_loop.epoch_loop._batches_that_stepped fit_loop.epoch_loop._update_learning_rates
fit_loop.epoch_loop.on_run_start fit_loop.epoch_loop.on_advance_end fit_loop.epoch_loop.batch_progress.current.ready
fit_loop.epoch_loop.automatic_optimization.run fit_loop.epoch_loop.manual_optimization.run
fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.increment_by
fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_by
_logger_connector.should_update_logs _logger_connector.update_train_step_metrics _data_connector._resolve_sampler
precision_plugin._after_closure precision_plugin._clip_gradients
lightning_module._on_before_batch_transfer lightning_module._current_fx_name lightning_module._automatic_optimization
"""
TORCH = """
_foreach_copy_ _foreach_mul_ _amp_update_scale_ _amp_foreach_non_finite_check_and_unscale_ Tensor._values
utils._python_dispatch.TorchDispatchMode _dynamo.config.recompile_limit
_dynamo.variables.builder.VariableBuilder._wrap _dynamo.variables.functions.WrapperUserFunctionVariable.self_args
_dynamo.variables.misc.RandomVariable _dynamo.variables.misc.LoggingLoggerVariable.call_method
_dynamo.variables.misc.PythonModuleVariable.call_obj_hasattr _dynamo.output_graph.OutputGraph.install_global_by_id
_dynamo.variables.higher_order_ops.AutogradFunctionApplyVariable.trace_backward_graph
_dynamo.variables.TensorVariable._method_register_hook
"""


def test_private_names_are_where_they_were():
    trainer = L.Trainer(accelerator="cpu", logger=False)
    trainer.strategy.connect(subjects.Regression())
    optimizer = torch.optim.SGD(trainer.lightning_module.parameters(), fused=True)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step()
    for owner, names in ((trainer, TRAINER), (torch, TORCH), (optimizer, "_step_supports_amp_scaling _opt_called")):
        for name in names.split():
            try:
                operator.attrgetter(name)(owner)
            except AttributeError:
                pytest.fail(f"{name} has moved. Update harness/internals and callbacks/cadence.py.")
