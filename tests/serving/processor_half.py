"""Prints what vLLM's processor makes of some requests, on whichever vLLM is first on the path."""

import json
import sys

import vllm
from support.served import ENGINE, prompt_of, requests
from vllm.engine.arg_utils import EngineArgs
from vllm.multimodal import MULTIMODAL_REGISTRY

from vlmprune.serving.vllm.image_plan import FIELD, ImagePlan
from vlmprune.serving.vllm.positions import prompt_positions


def processed(folder, plan):
    config = EngineArgs(folder, hf_overrides={"vlmprune": plan}, **ENGINE).create_model_config()
    processor = MULTIMODAL_REGISTRY.create_processor(config)
    text, images = prompt_of(folder, requests(0)[0])
    items = processor.info.parse_mm_data({"image": images})
    output = processor(text, items)
    image_plans = [ImagePlan.unpacked(x[FIELD].data) for x in output["mm_kwargs"]["image"]]
    places = [
        (x.offset, own.positions)
        for x, own in zip(output["mm_placeholders"]["image"], image_plans, strict=True)
    ]
    length = len(output["prompt_token_ids"])
    other = processor(text, items, hf_processor_mm_kwargs={"vlmprune": {"keep": 0.1}})
    return {
        "length": length,
        "next position": length + prompt_positions(length, places)[1],
        "shares a hash": bool({*output["mm_hashes"]["image"]} & {*other["mm_hashes"]["image"]}),
    }


if __name__ == "__main__":
    print(json.dumps([vllm.__version__, [processed(*x) for x in json.loads(sys.argv[1])]]))
