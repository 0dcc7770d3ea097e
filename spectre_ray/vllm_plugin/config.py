"""Tells vLLM about the method, and refuses bad settings before any weights are loaded."""

from vllm.config import SpeculativeConfig
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from spectre_ray.controller.policy import MAX_DRAFT
from spectre_ray.speculation.settings import Borrowing
from spectre_ray.vllm_plugin import wrong_version
from spectre_ray.vllm_plugin.options import Options, read_key


class SpectreConfig(SpeculatorConfig):
    speculator_class = "spectre_ray.vllm_plugin.speculator.SpectreSpeculator"
    supported_options = frozenset({"speculator_options"})

    @classmethod
    def configure(cls, spec: SpeculativeConfig) -> None:
        if refusal := wrong_version():
            raise ValueError(refusal)
        if spec.model is not None:
            raise ValueError("the fleet chooses the drafter; use speculator_options.drafters")
        if spec.num_speculative_tokens is None:
            spec.num_speculative_tokens = Borrowing.gamma - 1
        if (count := spec.num_speculative_tokens) > MAX_DRAFT:
            raise ValueError(f"num_speculative_tokens is {count}; use 1 to {MAX_DRAFT}")
        Options.parse(spec.speculator_options).name_for(spec.target_model_config.served_model_name)
        read_key()
        super().configure(spec)
