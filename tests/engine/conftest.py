"""vLLM in the test's own process: real configs and real models, without an engine around them."""

import os

import pytest

from tests.engine.running import ENVIRONMENT, engine_arguments


@pytest.fixture(scope="module")
def configure():
    """From engine arguments to vLLM's config."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.logger import configure_logging_if_needed

    def configure(model, **arguments):
        return EngineArgs(**engine_arguments(model=str(model), **arguments)).create_engine_config()

    before = dict(os.environ)
    os.environ.update(ENVIRONMENT)
    # The first time, this takes the handler of the `log` fixture away.
    configure_logging_if_needed(EngineArgs(model=os.curdir).create_logging_config())
    yield configure
    # vLLM sets variables for its workers, which engines started later must not inherit.
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(scope="module")
def load(configure, tmp_path_factory):
    """From engine arguments to the loaded model and its config, on one rank."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    rendezvous = f"file://{tmp_path_factory.mktemp('ranks')}/store"

    def load(model, **arguments):
        config = configure(model, **arguments)
        with set_current_vllm_config(config):
            distributed.init_distributed_environment(1, 0, rendezvous, 0, "gloo")
            distributed.destroy_model_parallel()  # the groups depend on whether the model has experts
            distributed.initialize_model_parallel()
            return get_model(vllm_config=config), config

    yield load
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()
