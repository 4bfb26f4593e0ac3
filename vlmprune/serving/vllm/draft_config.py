"""Describes our speculative method to vLLM. vLLM imports this in every process, so it stays light."""

from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig


class PredictionConfig(SpeculatorConfig):
    speculator_class = "vlmprune.serving.vllm.speculator.PredictionSpeculator"
