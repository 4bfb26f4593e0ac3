"""The plug-in for vLLM. Its processor half shortens the prompt, and its model half chooses the tokens."""


def register() -> None:
    """The entry point, which every process of vLLM calls. With no plan it imports next to nothing."""
    from vlmprune.serving.vllm.hooks import install

    install()
