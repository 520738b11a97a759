"""A scikit-learn callback for tests."""

from sklearn.callback import FitCallback


class Listener(FitCallback):
    """Keeps what it hears. At the given epoch or step it stops training, or raises `error`."""

    def __init__(self, stop_epoch=None, stop_step=None, error=None, per_step=False):
        self.stop_epoch, self.stop_step, self.error = stop_epoch, stop_step, error
        self.per_step = per_step or stop_step is not None
        self.calls, self.epochs, self.steps = [], [], []

    def setup(self, estimator, context):
        self.calls.append("setup")

    def teardown(self, estimator, context):
        self.calls.append("teardown")

    def on_fit_task_begin(self, estimator, context):
        self.calls.append(f"begin {context.task_name}")

    def on_fit_task_end(self, estimator, context):
        self.calls.append(f"end {context.task_name}")
        if context.task_name != "epoch":
            return False
        self.epochs.append(context.record)
        return self._stops(context.record["epoch"] == self.stop_epoch)

    def on_step_end(self, estimator, context, record):
        self.steps.append(record)
        return self._stops(record["step"] == self.stop_step)

    def _stops(self, now):
        if now and self.error:
            raise self.error
        return now


class FailsLast(Listener):
    """Raises when all the epochs are over, and the estimator has its new weights."""

    def on_fit_task_end(self, estimator, context):
        if context.task_name != "epoch":
            raise InterruptedError
