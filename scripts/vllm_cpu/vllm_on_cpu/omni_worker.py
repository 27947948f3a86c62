"""Omni's own autoregressive model runner, inside vLLM's CPU worker."""

from vllm.v1.worker import cpu_worker
from vllm.v1.worker.cpu_model_runner import CPUModelRunner
from vllm_omni.worker.gpu_ar_model_runner import GPUARModelRunner
from vllm_omni.worker.mixins import OmniWorkerMixin


class Runner(GPUARModelRunner, CPUModelRunner):
    pass


class Worker(OmniWorkerMixin, cpu_worker.CPUWorker):
    pass


cpu_worker.CPUModelRunner = Runner  # The worker has no setting for its runner's class.
